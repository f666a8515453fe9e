/* Posting work from an end's buffer, and printing its completions. */
#pragma once
#include "queues.h"

#define GRH_SIZE 40

struct ibv_sge span(struct end *e, size_t offset, uint32_t len);

/* Work requests: a plain SEND, an operation on the start of the target's buffer, and a datagram. */
#define SEND ((struct ibv_send_wr){.opcode = IBV_WR_SEND})
struct ibv_send_wr remote(enum ibv_wr_opcode opcode, struct end *target);
struct ibv_send_wr datagram(struct end *e, struct ibv_ah_attr path, uint32_t qp_num, uint32_t qkey);

/* These number the request, post it, and return the verb's status. Receives go to the SRQ if the
 * end has one. */
int try_recv_list(struct end *e, struct ibv_sge *list, int count);
int try_send_list(struct end *e, struct ibv_send_wr wr, struct ibv_sge *list, int count);
int try_recv(struct end *e, int len);
int try_send(struct end *e, struct ibv_send_wr wr, int len);
void post_recv(struct end *e, int len);
void post_send(struct end *e, struct ibv_send_wr wr, int len);

/* Takes the next completion into e->wc. */
bool poll_within(struct end *e, int ms);
/* Takes the next completion, which must be a success, without printing it. */
void succeed(struct end *e);
/* Print the next completion; the next `count` with their numbers; or that none comes. */
void completion(struct end *e);
void completions(struct end *e, int count);
void no_completion(struct end *e);

/* Sends a message and prints whether it arrived intact. */
void exchange(struct end *from, struct end *to);
