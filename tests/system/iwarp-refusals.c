/* Two connections that go wrong on purpose: the first is rejected with private data, and on the
 * second the client reads with a wrong key.
 *
 *   iwarp-refusals server|client ADDRESS PORT
 */
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(ok) ((ok) ? (void)0 : (perror(#ok), exit(1)))
#define DATA(text) (&(struct rdma_conn_param){.private_data = text, .private_data_len = sizeof text, \
	.responder_resources = 1, .initiator_depth = 1})
/* New for each use, since the library writes its CQs back. */
#define QUEUES (&(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}, .sq_sig_all = 1})

static void show(const struct rdma_cm_event *event)
{
	printf("%s \"%.*s\"\n", rdma_event_str(event->event), event->param.conn.private_data_len,
	       event->param.conn.private_data_len ? (const char *)event->param.conn.private_data : "");
}

static void show_next(struct rdma_cm_id *id)
{
	struct rdma_cm_event *event;
	MUST(!rdma_get_cm_event(id->channel, &event));
	show(event);
	MUST(!rdma_ack_cm_event(event));
}

static void serve(struct rdma_addrinfo *address)
{
	struct rdma_cm_id *listener, *id;
	MUST(!rdma_create_ep(&listener, address, NULL, QUEUES) && !rdma_listen(listener, 2));
	MUST(!rdma_get_request(listener, &id));
	show(id->event);
	MUST(!rdma_reject(id, "not now", sizeof "not now"));
	rdma_destroy_ep(id);

	MUST(!rdma_get_request(listener, &id));
	show(id->event);
	MUST(!rdma_accept(id, DATA("welcome")));
	show_next(id);
}

static void call(struct rdma_addrinfo *address)
{
	static char buffer[8];
	struct rdma_cm_id *id;
	struct ibv_mr *mr;
	struct ibv_wc wc;
	MUST(!rdma_create_ep(&id, address, NULL, QUEUES));
	MUST(rdma_connect(id, DATA("first")) && id->event);
	show(id->event);
	rdma_destroy_ep(id);

	MUST(!rdma_create_ep(&id, address, NULL, QUEUES) && (mr = rdma_reg_write(id, buffer, sizeof buffer)));
	MUST(!rdma_connect(id, DATA("second")));
	show(id->event);
	MUST(!rdma_post_read(id, NULL, buffer, sizeof buffer, mr, 0, 4096, 0xbad00));
	MUST(rdma_get_send_comp(id, &wc) == 1);
	printf("the read %s\n", wc.status == IBV_WC_SUCCESS ? "succeeded" : "failed");
	show_next(id);
}

int main(int argc, char **argv)
{
	if (argc != 4) {
		fputs("usage: iwarp-refusals server|client ADDRESS PORT\n", stderr);
		return 2;
	}
	struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP}, *address;
	hints.ai_flags = strcmp(argv[1], "server") ? 0 : RAI_PASSIVE;
	MUST(!rdma_getaddrinfo(argv[2], argv[3], &hints, &address));
	(hints.ai_flags ? serve : call)(address);
	return 0;
}
