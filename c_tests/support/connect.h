/* Steps of connection management. Those that set a scenario up print nothing. */
#pragma once
#include "work.h"

/* A port that nothing listens on. */
#define UNUSED_PORT 9

struct sockaddr *address(const char *text, int port);
const char *address_text(const struct sockaddr *address);
int port_of(struct rdma_cm_id *id);

/* Parameters with `len` bytes of private data that begin with `text`. */
struct rdma_conn_param *params(const char *text, int len);
#define PLAIN params("", 0)

/* Gives the end a new id, and a channel unless it has one. */
void open_end(struct end *e, enum rdma_port_space ps);
int set_flag(struct rdma_cm_id *id, int option, int value);

/* Print and acknowledge the next event. They return its type, or -1 when none comes.
 * A connect request's new id becomes the server's. */
int event_within(struct end *e, int ms);
int event(struct end *e);
int no_event(struct end *e);
/* Takes the next event, which must be of this type, without printing it. */
void expect(struct end *e, enum rdma_cm_event_type type);
/* Takes the next event and leaves it unacknowledged. */
struct rdma_cm_event *held_event(struct end *e);

/* These start the listener and return its port. */
int listen_at(const char *text, enum rdma_port_space ps);
int listen_on(enum rdma_port_space ps);

/* These resolve the address and the route. */
void resolve_to(struct end *e, struct sockaddr *destination);
void resolve(struct end *e, int port);

/* Creates the id's QP. */
void make_qp(struct end *e);
/* Creates a QP that the id does not know of, and returns its number. */
uint32_t own_qp(struct end *e);
/* Moves that QP to a state, with the attributes that the id gives. */
void advance_own_qp(struct end *e, enum ibv_qp_state state);

/* Gives the end a new id with a route and a QP. */
void ready_for(struct end *e, struct sockaddr *destination, enum rdma_port_space ps);
/* The same, and sends a request. */
void dial(struct end *e, struct sockaddr *destination);

/* Stages of the usual connection: the client has a route to the listener and a QP; the server
 * has its request; both are established. `accepted` goes from the second to the third. */
void ready(enum rdma_port_space ps);
void requested(struct rdma_conn_param *p);
void connected(struct rdma_conn_param *p);
void accepted(struct rdma_conn_param *p);

/* Connects the client and the server with RC QPs: without the CM, on ports that allow it. */
void rc_pair(void);
