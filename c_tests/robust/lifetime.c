/* What a process may do to itself while the library is at work: fork, exec, exit, unload it, change user. */
#include <stdatomic.h>

#include "crowd.h"
#include "twin.h"

static atomic_bool enough;

static void *keep_connecting(void *unused)
{
	while (!enough)
		connect_to_self();
	return unused;
}

static pthread_t start_thread(void *(*body)(void *))
{
	pthread_t thread;
	MUST(!pthread_create(&thread, NULL, body, NULL));
	return thread;
}

/* Not on the kernel's devices: rxe and siw let no child post through a context that it inherited. */
SCENARIO(fork_at_any_moment, ANY | BUILT_IN)
{
	choose_stream(0);
	join_at(host, &client, &server);
	pthread_t busy[] = {start_thread(keep_connecting), start_thread(keep_connecting)};
	for (long round = 0; round < rounds(100); round++, progressed()) {
		usleep(random_below(2000));
		await_exit(spawn(connect_to_self));
	}
	enough = true;
	MUST(!pthread_join(busy[0], NULL) && !pthread_join(busy[1], NULL));
	no_event(&server);
	exchange(&client, &server);
}

static int delay_us;

static void fork_beside_the_first_call(void)
{
	pthread_t busy = start_thread(keep_connecting);
	usleep(delay_us);
	await_exit(spawn(connect_to_self));
	enough = true;
	MUST(!pthread_join(busy, NULL));
}

SCENARIO(fork_during_the_first_call, ANY | BUILT_IN)
{
	choose_stream(0);
	for (long round = 0; round < rounds(60); round++, progressed()) {
		delay_us = random_below(3000);
		await_exit(spawn(fork_beside_the_first_call));
	}
	puts("parent and child both connected each time");
}

static void make_first_id(void)
{
	open_end(&client, RDMA_PS_TCP);
}

static void disown_and_connect(void)
{
	SHOW("bind the parent's id", rdma_bind_addr(client.id, address(host, 0)));
	connect_to_self();
}

/* glibc runs no handler that is registered once a fork is under way. */
SCENARIO(first_call_during_a_fork, ANY | BUILT_IN)
{
	MUST(!pthread_atfork(make_first_id, NULL, NULL));
	await_exit(spawn(disown_and_connect));
	connect_to_self();
}

/* The child's part of a connection, on a port of its choice. */
static void accept_parent(int port, void (*after_listening)(void))
{
	listener.id = new_listener(listener.channel = new_channel(), port, 1);
	if (after_listening)
		after_listening();
	tell(port_of(listener.id));
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	make_qp(&server);
	MUST(!rdma_accept(server.id, &usual_terms));
	expect(&server, RDMA_CM_EVENT_ESTABLISHED);
}

static int connect_to_child(void)
{
	struct sockaddr_in to = host_at(hear());
	ready_for(&client, (struct sockaddr *)&to, RDMA_PS_TCP);
	post_recv(&client, 64);
	MUST(!rdma_connect(client.id, &usual_terms));
	expect(&client, RDMA_CM_EVENT_ESTABLISHED);
	tell(0);
	return ntohs(to.sin_port);
}

static void say_last_words(void)
{
	hear();
	strcpy(server.buf, "goodbye");
	post_send(&server, SEND, 8);
}

static void hear_last_words(void)
{
	expect(&client, RDMA_CM_EVENT_DISCONNECTED);
	MUST(poll_within(&client, 0) && client.wc.status == IBV_WC_SUCCESS && !strcmp(client.buf, "goodbye"));
	client.buf[0] = 0;
	release(&client);
}

static void become_another_program(void)
{
	int before = open_descriptors();
	accept_parent(0, NULL);
	say_last_words();
	tell(before);
	execlp("sleep", "sleep", "60", NULL);
}

SCENARIO(exec_ends_the_connections, ANY | BUILT_IN)
{
	char folder[32];
	pid_t child = spawn(become_another_program);
	int port = connect_to_child(), before = hear(), inherited;
	hear_last_words();
	puts("its message came, and then DISCONNECTED");
	snprintf(folder, sizeof folder, "/proc/%d/fd", child);
	/* The new program opens files of its own as it starts, so only the lowest count is what it inherited. */
	for (long end = now_ms() + WAIT_MS; (inherited = entries_in(folder) - before) > 0 && now_ms() < end;)
		usleep(1000);
	printf("descriptors that the new program has inherited: %d\n", inherited);
	open_end(&listener, RDMA_PS_TCP);
	/* The kernel lets go of its files one by one. */
	struct sockaddr *place = address(host, port);
	for (long end = now_ms() + WAIT_MS; rdma_bind_addr(listener.id, place); usleep(1000))
		MUST(errno == EADDRINUSE && now_ms() < end);
	puts("its port can be bound");
	kill_child(child);
}

static void *wait_for_events(void *unused)
{
	take(new_channel());
	return unused;
}

static void *poll_for_ever(void *unused)
{
	for (struct ibv_wc wc;; usleep(10))
		MUST(ibv_poll_cq(server.cq, 1, &wc) >= 0);
	return unused;
}

static void *make_ids_for_ever(void *unused)
{
	for (struct rdma_event_channel *channel = new_channel();; usleep(10))
		drop(start_dialling(channel, UNUSED_PORT));
	return unused;
}

static void exit_among_threads(void)
{
	start_thread(wait_for_events);
	start_thread(make_ids_for_ever);
	accept_parent(0, NULL);
	start_thread(poll_for_ever);
	usleep(delay_us);
	say_last_words();
}

SCENARIO(exit_with_live_threads, ANY | BUILT_IN)
{
	choose_stream(0);
	for (long round = 0; round < rounds(50); round++, progressed()) {
		delay_us = random_below(3000);
		pid_t child = spawn(exit_among_threads);
		connect_to_child();
		await_exit(child);
		hear_last_words();
	}
	puts("each time it exited with 0, its message came, and then DISCONNECTED");
}

static void serve_without_privileges(void)
{
	accept_parent(700, become_second_user);
	say_last_words();
	succeed(&server);
}

SCENARIO(privileges_dropped_after_listen, ANY | BUILT_IN)
{
	need_second_user();
	pid_t child = spawn(serve_without_privileges);
	connect_to_child();
	await_exit(child);
	hear_last_words();
	puts("its message came, and then DISCONNECTED");
}

/* The library's thread, its fork handlers and its exit hook all run after this `dlclose`. */
SCENARIO(dlclose_with_a_listener_left, ANY | BUILT_IN)
{
	void *twin = load_twin();
	struct rdma_event_channel *channel = IN(twin, rdma_create_event_channel)();
	struct rdma_cm_id *id;
	MUST(channel && !IN(twin, rdma_create_id)(channel, &id, NULL, RDMA_PS_TCP));
	MUST(!IN(twin, rdma_bind_addr)(id, address(host, 22401)) && !IN(twin, rdma_listen)(id, 1));
	SHOW("dlclose", dlclose(twin));
	dial(&client, address(host, 22401));
	fact("a request still arrives", readable(channel->fd, WAIT_MS));
	await_exit(spawn(connect_to_self));
}
