/* Very many connections: in turn, at once, and more than a listener will take. */
#include "crowd.h"

SCENARIO(connections_in_turn, ANY | BUILT_IN)
{
	enum { SLACK = 64 << 10 };
	long total = rounds(100000), settled = 0;
	set_limit(RLIMIT_NOFILE, 64);
	struct rdma_event_channel *channel = new_channel();
	int port = port_of(new_listener(channel, 0, 1));
	for (long round = 0; round < total; round++) {
		if (round % 100 == 0)
			progressed();
		if (round == total / 10)
			settled = heap_bytes();
		start_dialling(channel, port);
		struct rdma_cm_id *ends[] = {await(channel, RDMA_CM_EVENT_ESTABLISHED),
					     await(channel, RDMA_CM_EVENT_ESTABLISHED)};
		MUST(!rdma_disconnect(ends[round % 2]));
		drop(await(channel, RDMA_CM_EVENT_DISCONNECTED));
		drop(await(channel, RDMA_CM_EVENT_DISCONNECTED));
	}
	fprintf(stderr, "the heap grew by %ld bytes\n", heap_bytes() - settled);
	fact("memory is flat", heap_bytes() - settled < SLACK);
}

/* Keeps some connections on their way until `count` are established. */
static struct rdma_cm_id **connect_many(struct rdma_event_channel *channel, int port, long count)
{
	enum { WINDOW = 64 };
	struct rdma_cm_id **ids = calloc(count, sizeof *ids);
	for (long started = 0, done = 0; done < count; progressed()) {
		for (; port && started < count && started < done + WINDOW; started++)
			start_dialling(channel, port);
		ids[done++] = await(channel, RDMA_CM_EVENT_ESTABLISHED);
	}
	return ids;
}

static long crowd_size;

/* Prints what became of the connections, once the peer has seen the end of all of its own. */
static void count_disconnections(const char *who, struct rdma_event_channel *channel, bool prints_first)
{
	long twice = 0;
	for (long i = 0; i < crowd_size; i++, progressed()) {
		struct rdma_cm_id *id = await(channel, RDMA_CM_EVENT_DISCONNECTED);
		twice += id->context != NULL;
		id->context = channel;
		rdma_disconnect(id);
	}
	if (!prints_first)
		tell(0);
	hear();
	while (readable(channel->fd, QUIET_MS))
		twice += take(channel).event != RDMA_CM_EVENT_TIMEWAIT_EXIT;
	printf("%s: each had DISCONNECTED, and %ld had more\n", who, twice);
	if (prints_first)
		tell(0);
}

static void disconnect_all(struct rdma_cm_id **ids, int stride)
{
	for (long i = 0; i < crowd_size; i += stride)
		MUST(!rdma_disconnect(ids[i]));
	free(ids);
}

static void host_a_crowd(void)
{
	struct rdma_event_channel *channel = new_channel();
	tell(port_of(new_listener(channel, 0, 0)));
	struct rdma_cm_id **ids = connect_many(channel, 0, crowd_size);
	tell(0);
	hear();
	disconnect_all(ids, 2);
	count_disconnections("server", channel, true);
}

/* The client disconnects them all, and at the same time the server every other one. */
static void gather_and_scatter(long size)
{
	crowd_size = size;
	pid_t child = spawn(host_a_crowd);
	struct rdma_event_channel *channel = new_channel();
	long before = heap_bytes();
	struct rdma_cm_id **ids = connect_many(channel, hear(), size);
	hear();
	fprintf(stderr, "%ld bytes each\n", (heap_bytes() - before) / size);
	fact("at most 8 KiB each", heap_bytes() - before <= size * 8192 + (2 << 20));
	tell(0);
	disconnect_all(ids, 1);
	count_disconnections("client", channel, false);
	await_exit(child);
}

SCENARIO(a_thousand_disconnect_at_once, ANY | BUILT_IN)
{
	set_limit(RLIMIT_NOFILE, RLIM_INFINITY);
	gather_and_scatter(1000);
}

/* An iWARP connection is a TCP socket, so it needs a descriptor. */
SCENARIO(many_live_connections_with_few_descriptors, IB_CM | BUILT_IN)
{
	enum { MOST = 25000 };
	set_limit(RLIMIT_NOFILE, 1024);
	gather_and_scatter(rounds(MOST) < MOST ? rounds(MOST) : MOST);
}

/* As docs/limits.md states them. */
enum { LARGEST_BACKLOG = 1024, WAITING_REQUESTS = 32768, SILENT_CONNECTIONS = 256 };

static void flood_with_requests(void)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_conn_param terms = usual_terms;
	int port = hear();
	start_dialling(channel, hear());
	struct rdma_cm_id *marker = await(channel, RDMA_CM_EVENT_ESTABLISHED);
	for (terms.qp_num = 2; terms.qp_num < LARGEST_BACKLOG + WAITING_REQUESTS + 2000; terms.qp_num++) {
		struct rdma_cm_id *id = start_dialling(channel, port);
		take(channel);
		MUST(!rdma_resolve_route(id, WAIT_MS));
		take(channel);
		MUST(!rdma_connect(id, &terms));
	}
	MUST(!rdma_disconnect(marker));
	hear();
}

SCENARIO(flood_of_requests, ROCE | BUILT_IN | ALONE)
{
	long requests = 0;
	set_port_range(1024, 65535);
	pid_t child = spawn(flood_with_requests);
	struct rdma_event_channel *flooded = new_channel(), *other = new_channel();
	tell(port_of(new_listener(flooded, 0, 0)));
	long before = heap_bytes();
	tell(port_of(new_listener(other, 0, 0)));
	await(other, RDMA_CM_EVENT_ESTABLISHED);
	alarm(300);
	await(other, RDMA_CM_EVENT_DISCONNECTED);
	fprintf(stderr, "the heap grew by %ld bytes\n", heap_bytes() - before);
	fact("it costs less than 96 MiB", heap_bytes() - before < 96 << 20);
	kill_child(child);
	/* By the time that its rings are unmapped, no request that it repeated is left in them. */
	MUST(falls_to(mapped_rings, 0));
	connect_to_self();
	puts("another listener still takes connections");
	for (; readable(flooded->fd, 0); requests++)
		drop(take(flooded).id);
	printf("requests kept: %ld\n", requests);
}

static void connect_and_say_nothing(void)
{
	struct sockaddr_in to = host_at(hear());
	for (int i = 0; i < 3 * SILENT_CONNECTIONS; i++)
		MUST(!connect(socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&to, sizeof to));
	tell(0);
	hear();
}

SCENARIO(flood_of_silent_connections, IWARP | BUILT_IN)
{
	pid_t child = spawn(connect_and_say_nothing);
	int port = listen_on(RDMA_PS_TCP);
	ready_for(&client, address(host, port), RDMA_PS_TCP);
	int descriptors = open_descriptors(), most = 0;
	long before = heap_bytes();
	tell(port);
	hear();
	MUST(!rdma_connect(client.id, PLAIN));
	do {
		int now = open_descriptors() - descriptors;
		most = now > most ? now : most;
	} while (!readable(listener.channel->fd, 5));
	/* The real client's is one more, and a listing may see both one that goes and its successor. */
	fact("it keeps no more than the limit", most <= SILENT_CONNECTIONS + 2);
	fact("they cost less than 2 MiB", heap_bytes() - before < 2 << 20);
	event(&listener);
	accepted(PLAIN);
	exchange(&client, &server);
	kill_child(child);
	fact("they go with their owner", falls_to(open_descriptors, descriptors + 1));
}
