/* Connections in numbers: each is a bare id with a small QP, driven by its events. */
#pragma once
#include "connect.h"
#include "measure.h"
#include "process.h"

/* These take no memory, however often they are used. */
struct sockaddr_in host_at(int port);
extern struct rdma_conn_param usual_terms;

struct rdma_event_channel *new_channel(void);
/* Listens at the host's address. Port 0 means any. */
struct rdma_cm_id *new_listener(struct rdma_event_channel *channel, int port, int backlog);
/* Makes an id and starts to resolve the host's address. */
struct rdma_cm_id *start_dialling(struct rdma_event_channel *channel, int port);
/* Gives the id a QP and a CQ, which `drop` destroys with it. */
int add_qp(struct rdma_cm_id *id);
void drop_qp(struct rdma_cm_id *id);
void drop(struct rdma_cm_id *id);

/* A copy of the next event, which has been acknowledged. */
struct rdma_cm_event take(struct rdma_event_channel *channel);
/* Takes the step towards a connection that an event calls for. False if it calls for none. */
bool carry_on(const struct rdma_cm_event *ev);
/* The next event that calls for no step, and is not TIMEWAIT_EXIT. */
struct rdma_cm_event outcome(struct rdma_event_channel *channel);
/* The same, for one that must be of this type. Returns its id. */
struct rdma_cm_id *await(struct rdma_event_channel *channel, enum rdma_cm_event_type type);
/* Whether an event says that its connection has ended, or will never be. */
bool is_terminal(enum rdma_cm_event_type type);

/* For `spawn`: tells its port, and then accepts connections and follows their ends for ever. */
void serve_all(void);
/* Listens, connects to itself, sends a message, and releases all that it made. */
void connect_to_self(void);

/* Destroys an end's id, QP, region and CQ, so that it can be used again. */
void release(struct end *e);
/* Connects two ends in this process through an address, and destroys the listener. */
void join_at(const char *text, struct end *active, struct end *passive);
