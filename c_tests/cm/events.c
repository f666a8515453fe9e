/* Event channels: their descriptors, acknowledgements, signals, and migration between them. */
#include <fcntl.h>
#include <signal.h>
#include <sys/epoll.h>

#include "connect.h"
#include "process.h"

static void start_resolving(struct end *e)
{
	MUST(!rdma_resolve_addr(e->id, NULL, address(host, UNUSED_PORT), WAIT_MS));
}

static void queue_an_event(struct end *e)
{
	open_end(e, RDMA_PS_TCP);
	start_resolving(e);
	MUST(readable(e->channel->fd, WAIT_MS));
}

static int take_an_event(void)
{
	struct rdma_cm_event *ev;
	return rdma_get_cm_event(client.channel, &ev) ?: rdma_ack_cm_event(ev);
}

SCENARIO(event_names, ANY)
{
	for (int type = 0; type <= RDMA_CM_EVENT_TIMEWAIT_EXIT; type++)
		puts(rdma_event_str(type));
	puts(rdma_event_str(999));
}

SCENARIO(nonblocking_channel, ANY)
{
	open_end(&client, RDMA_PS_TCP);
	fact("closed on exec", fcntl(client.channel->fd, F_GETFD) & FD_CLOEXEC);
	fact("blocking at first", !(fcntl(client.channel->fd, F_GETFL) & O_NONBLOCK));
	set_nonblocking(client.channel->fd);
	SHOW("empty", take_an_event());
	queue_an_event(&client);
	SHOW("one queued", take_an_event());
	fact("readable", readable(client.channel->fd, 0));
	SHOW("empty again", take_an_event());
	SHOW("nowhere to put it", rdma_get_cm_event(client.channel, NULL));
}

SCENARIO(edge_triggered_epoll, ANY)
{
	struct epoll_event ready = {.events = EPOLLIN | EPOLLET};
	int epoll = epoll_create1(0);
	open_end(&client, RDMA_PS_TCP);
	MUST(!epoll_ctl(epoll, EPOLL_CTL_ADD, client.channel->fd, &ready));
	for (int i = 0; i < 3; i++) {
		open_end(&client, RDMA_PS_TCP);
		start_resolving(&client);
		SHOW("edge", epoll_wait(epoll, &ready, 1, WAIT_MS));
	}
	SHOW("no new edge", epoll_wait(epoll, &ready, 1, QUIET_MS));
	for (int i = 0; i < 3; i++)
		event(&client);
	no_event(&client);
}

SCENARIO(destroy_withdraws_events, ANY)
{
	queue_an_event(&client);
	struct rdma_cm_id *kept = client.id;
	open_end(&client, RDMA_PS_TCP);
	start_resolving(&client);
	SHOW("destroy", rdma_destroy_id(client.id));
	event(&client);
	fact("it is the other id's", client.last.id == kept);
	queue_an_event(&client);
	SHOW("destroy", rdma_destroy_id(client.id));
	fact("readable", readable(client.channel->fd, 0));
}

static int destroy_client(void)
{
	return rdma_destroy_id(client.id);
}

static int destroy_listener(void)
{
	return rdma_destroy_id(listener.id);
}

static void show_wait_for_ack(const char *label, int (*call)(void), struct rdma_cm_event *held)
{
	struct background waiter;
	start_call(&waiter, call);
	MUST(!ended_within(&waiter, QUIET_MS));
	printf("%s: blocked\n", label);
	SHOW("ack", rdma_ack_cm_event(held));
	show_call(label, &waiter, WAIT_MS);
}

SCENARIO(destroy_waits_for_the_ack, ANY)
{
	queue_an_event(&client);
	show_wait_for_ack("destroy", destroy_client, held_event(&client));
}

SCENARIO(a_request_counts_against_its_listener, IB_CM)
{
	dial(&client, address(host, listen_on(RDMA_PS_TCP)));
	struct rdma_cm_event *request = held_event(&listener);
	SHOW("destroy the new id", rdma_destroy_id(request->id));
	show_wait_for_ack("destroy the listener", destroy_listener, request);
}

SCENARIO(events_acknowledged_out_of_order, ANY)
{
	queue_an_event(&client);
	struct rdma_cm_event *first = held_event(&client);
	MUST(!rdma_resolve_route(client.id, WAIT_MS));
	struct rdma_cm_event *second = held_event(&client);
	printf("%s, %s\n", rdma_event_str(first->event), rdma_event_str(second->event));
	SHOW("ack the second", rdma_ack_cm_event(second));
	SHOW("ack the first", rdma_ack_cm_event(first));
	SHOW("destroy", rdma_destroy_id(client.id));
}

static void ignore(int signal)
{
	(void)signal;
}

static void interrupt_a_waiter(struct background *waiter, int flags)
{
	MUST(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = flags}, NULL));
	open_end(&client, RDMA_PS_TCP);
	start_call(waiter, take_an_event);
	MUST(!pthread_kill(waiter->thread, SIGUSR1));
}

SCENARIO(signal_interrupts_the_wait, ANY)
{
	struct background waiter;
	interrupt_a_waiter(&waiter, 0);
	show_interrupted("get event", &waiter);
}

SCENARIO(restarting_signal_does_not, ANY)
{
	struct background waiter;
	interrupt_a_waiter(&waiter, SA_RESTART);
	show_call("get event", &waiter, QUIET_MS);
	start_resolving(&client);
	show_call("get event", &waiter, WAIT_MS);
}

SCENARIO(cancel_a_waiting_thread, ANY)
{
	struct background waiter;
	void *result;
	open_end(&client, RDMA_PS_TCP);
	start_call(&waiter, take_an_event);
	MUST(!pthread_cancel(waiter.thread) && !pthread_join(waiter.thread, &result));
	fact("cancelled", result == PTHREAD_CANCELED);
	start_resolving(&client);
	event(&client);
}

static struct end other = {.name = "other channel"};

static int migrate(struct end *e)
{
	MUST(other.channel || (other.channel = rdma_create_event_channel()));
	return rdma_migrate_id(e->id, other.channel);
}

static int migrate_client(void)
{
	return migrate(&client);
}

SCENARIO(migrate_moves_queued_events, ANY)
{
	queue_an_event(&client);
	SHOW("migrate", migrate(&client));
	fact("the id has the new channel", client.id->channel == other.channel);
	no_event(&client);
	event(&other);
	SHOW("to the same channel", migrate(&client));
	rdma_destroy_event_channel(client.channel);
	MUST(!rdma_resolve_route(client.id, WAIT_MS));
	event(&other);
}

SCENARIO(migrate_waits_for_the_ack, ANY)
{
	queue_an_event(&client);
	show_wait_for_ack("migrate", migrate_client, held_event(&client));
}

SCENARIO(migrate_a_connection, ANY)
{
	connected(PLAIN);
	SHOW("migrate", migrate(&server));
	exchange(&client, &server);
	MUST(!rdma_disconnect(client.id));
	event(&other);
	no_event(&listener);
}

/* Linux loses such a request. */
SCENARIO(migrate_a_listener_with_a_request_queued, ANY | BUILT_IN)
{
	dial(&client, address(host, listen_on(RDMA_PS_TCP)));
	MUST(readable(listener.channel->fd, WAIT_MS));
	SHOW("migrate", migrate(&listener));
	no_event(&listener);
	event(&other);
	fact("the new id has the new channel", server.id->channel == other.channel);
	SHOW("reject", rdma_reject(server.id, NULL, 0));
	event(&client);
}

SCENARIO(migrate_to_synchronous_and_back, ANY)
{
	open_end(&client, RDMA_PS_TCP);
	SHOW("to no channel", rdma_migrate_id(client.id, NULL));
	SHOW("to no channel again", rdma_migrate_id(client.id, NULL));
	SHOW("resolve", rdma_resolve_addr(client.id, NULL, address(host, UNUSED_PORT), WAIT_MS));
	puts(rdma_event_str(client.id->event->event));
	no_event(&client);
	SHOW("back", rdma_migrate_id(client.id, client.channel));
	fact("still holds an event", client.id->event);
	MUST(!rdma_resolve_route(client.id, WAIT_MS));
	event(&client);
}
