/* pthread_cancel in each call that blocks, and in those that do not. */
#include <rdma/rdma_verbs.h>
#include <rdma/rsocket.h>
#include <semaphore.h>

#include "crowd.h"

static void finish_cancelled(const char *label, pthread_t thread)
{
	void *result;
	MUST(!pthread_cancel(thread) && !pthread_join(thread, &result));
	printf("%s: %s\n", label, result == PTHREAD_CANCELED ? "cancelled" : "returned");
}

static void cancel(const char *label, int (*call)(void))
{
	struct background b;
	start_call(&b, call);
	finish_cancelled(label, b.thread);
}

static int get_cq_event(void)
{
	return ibv_get_cq_event(server.completions, &(struct ibv_cq *){0}, &(void *){0});
}

static int get_async_event(void)
{
	return ibv_get_async_event(server.verbs, &(struct ibv_async_event){0});
}

static int destroy_cq(void)
{
	return ibv_destroy_cq(server.cq);
}

static int poll_nothing(void)
{
	return rpoll(&(struct pollfd){.fd = server.completions->fd, .events = POLLIN}, 1, -1);
}

SCENARIO(cancel_waits_for_verbs_events, ANY)
{
	server.with.completion_channel = true;
	join_at(host, &client, &server);
	MUST(!ibv_req_notify_cq(server.cq, 0));
	cancel("ibv_get_cq_event", get_cq_event);
	cancel("ibv_get_async_event", get_async_event);
	cancel("rpoll", poll_nothing);
	exchange(&client, &server);
	SHOW("the event is still to be had", get_cq_event());
	rdma_destroy_qp(server.id);
	cancel("ibv_destroy_cq, before the acknowledgement", destroy_cq);
	connect_to_self();
}

static struct rdma_cm_id *waiting;

static int get_request(void)
{
	return rdma_get_request(listener.id, &waiting);
}

static int connect_waiting(void)
{
	return rdma_connect(waiting, &usual_terms);
}

static int accept_waiting(void)
{
	return rdma_accept(waiting, &usual_terms);
}

static int disconnect_waiting(void)
{
	return rdma_disconnect(waiting);
}

static int get_recv_comp(void)
{
	return rdma_get_recv_comp(waiting, &(struct ibv_wc){0});
}

static int get_send_comp(void)
{
	return rdma_get_send_comp(waiting, &(struct ibv_wc){0});
}

SCENARIO(cancel_a_synchronous_client, ANY)
{
	struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	waiting = start_dialling(NULL, listen_on(RDMA_PS_TCP));
	MUST(!rdma_resolve_route(waiting, WAIT_MS) && !rdma_create_qp(waiting, NULL, &attr));
	cancel("rdma_get_recv_comp", get_recv_comp);
	cancel("rdma_get_send_comp", get_send_comp);
	cancel("rdma_connect", connect_waiting);
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	rdma_destroy_ep(waiting);
	connect_to_self();
}

/* The client takes its reply late, and never answers the disconnection. */
SCENARIO(cancel_a_synchronous_server, IB_CM)
{
	listener.id = new_listener(NULL, 0, 1);
	cancel("rdma_get_request", get_request);
	dial(&client, rdma_get_local_addr(listener.id));
	MUST(!get_request() && !add_qp(waiting));
	cancel("rdma_accept", accept_waiting);
	event(&client);
	MUST(take(waiting->channel).event == RDMA_CM_EVENT_ESTABLISHED);
	cancel("rdma_disconnect", disconnect_waiting);
	event(&client);
	drop(waiting);
	connect_to_self();
}

static int resolve_a_silent_neighbour(void)
{
	return rdma_resolve_addr(waiting, NULL, address("192.0.2.98", UNUSED_PORT), WAIT_MS);
}

SCENARIO(cancel_a_synchronous_resolution, ROCE)
{
	MUST(!rdma_create_id(NULL, &waiting, NULL, RDMA_PS_TCP));
	cancel("rdma_resolve_addr", resolve_a_silent_neighbour);
	drop(waiting);
	connect_to_self();
}

static int migrate_client(void)
{
	return rdma_migrate_id(client.id, server.channel);
}

static int leave_group(void)
{
	return rdma_leave_multicast(client.id, address("239.1.2.9", 0));
}

SCENARIO(cancel_waits_for_an_ack, IB_CM)
{
	server.channel = new_channel();
	open_end(&client, RDMA_PS_UDP);
	MUST(!rdma_bind_addr(client.id, address(host, 0)));
	MUST(!rdma_join_multicast(client.id, address("239.1.2.9", 0), NULL));
	struct rdma_cm_event *ev = held_event(&client);
	cancel("rdma_migrate_id", migrate_client);
	cancel("rdma_leave_multicast", leave_group);
	SHOW("ack", rdma_ack_cm_event(ev));
	SHOW("destroy", rdma_destroy_id(client.id));
}

static bool came_through;

static void *work_with_a_cancellation_pending(void *unused)
{
	struct ibv_wc wc;
	pthread_cancel(pthread_self());
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *listening = new_listener(channel, 0, 1), *id = start_dialling(channel, UNUSED_PORT);
	MUST(!pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL) && take(channel).id == id);
	MUST(!pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL));
	MUST(!add_qp(id) && !ibv_post_recv(id->qp, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}));
	MUST(!ibv_poll_cq(id->qp->recv_cq, 1, &wc));
	drop(id);
	drop(listening);
	rdma_destroy_event_channel(channel);
	came_through = true;
	pthread_testcancel();
	return unused;
}

SCENARIO(calls_that_do_not_wait_are_not_cancelled, ANY | BUILT_IN)
{
	pthread_t thread;
	MUST(!pthread_create(&thread, NULL, work_with_a_cancellation_pending, NULL));
	finish_cancelled("the thread", thread);
	fact("only after its last call", came_through);
	connect_to_self();
}

static sem_t reading;
static int taken;

static void *count_events(void *channel)
{
	for (sem_post(&reading);; taken++)
		take(channel);
	return NULL;
}

/* libc may act on a cancellation just after the wait has ended. */
SCENARIO(cancellation_loses_no_event, ANY | BUILT_IN)
{
	struct rdma_event_channel *channel = new_channel();
	long lost = 0;
	choose_stream(0);
	MUST(!sem_init(&reading, 0, 0));
	for (long round = 0; round < rounds(500); round++, progressed()) {
		pthread_t reader;
		taken = 0;
		MUST(!pthread_create(&reader, NULL, count_events, channel) && !sem_wait(&reading));
		usleep(random_below(300));
		struct rdma_cm_id *id = start_dialling(channel, UNUSED_PORT);
		MUST(!pthread_cancel(reader) && !pthread_join(reader, NULL));
		lost += !taken && !readable(channel->fd, 0);
		drop(id);
	}
	printf("events neither taken nor waiting: %ld\n", lost);
	rdma_destroy_event_channel(channel);
}
