/* Devices and queue pairs, set up by verbs alone. Every QP here is on port 1. */
#pragma once
#include "end.h"

#define QKEY 0x11223344

/* Opens the first device and allocates a PD, unless the end has them. */
void open_device(struct end *e);
struct ibv_device_attr device_attr(struct end *e);
struct ibv_port_attr port_attr(struct end *e);

/* Every kind of access that the end's device offers. */
int full_access(struct end *e);
/* Registers the end's buffer once more. */
struct ibv_mr *region(struct end *e, int access);

/* Makes the end's CQ (unless it has one), region and SRQ, and returns attributes for its QP. */
struct ibv_qp_init_attr queues(struct end *e, enum ibv_qp_type type);
/* Opens the device and creates a QP, in RESET. */
void create_qp(struct end *e, enum ibv_qp_type type);

/* The way to this host: by LID alone on InfiniBand, by the GID of `host` on RoCE. */
struct ibv_ah_attr path_to_host(struct end *e);

/* Fills in exactly what the step to `state` requires, and returns the mask. */
int step_attr(struct end *e, const struct end *peer, enum ibv_qp_state state, struct ibv_qp_attr *attr);
/* Takes every step from the QP's state up to `state`. */
void advance(struct end *e, const struct end *peer, enum ibv_qp_state state);
/* A transition with no attribute but the state. */
int set_state(struct end *e, enum ibv_qp_state state);

/* Brings the client's and the server's QPs to RTS, facing each other. `pair` creates them first. */
void join_qps(void);
void pair(enum ibv_qp_type type);

struct ibv_qp_attr qp_attr(struct ibv_qp *qp);
void show_state(struct end *e);
/* Prints the state once it is `state`, or after the wait for that has run out. */
void await_state(struct end *e, enum ibv_qp_state state);

/* Prints and acknowledges the next asynchronous event. */
void async_event_within(struct end *e, int ms);
void async_event(struct end *e);
