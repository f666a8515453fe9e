/* Moving data through streams, and waiting for it. */
#include <signal.h>

#include "sockets.h"

static size_t bulk;

SCENARIO(flags_of_a_receive, ANY)
{
	struct iovec parts[] = {{"one ", 4}, {"", 0}, {"two ", 4}};
	join_sockets(NULL);
	show_text("nothing yet", far, 100, MSG_DONTWAIT);
	SHOW("an empty send", rsend(near, "", 0, 0));
	SHOW("writev", rwritev(near, parts, COUNT(parts)));
	show_text("peek", far, 3, MSG_PEEK);
	show_text("receive", far, 4, 0);
	SHOW("sendmsg", rsendmsg(near, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 1}, 0));
	SHOW("write", rwrite(near, "three", 5));
	show_text("all of 10", far, 10, MSG_WAITALL);
	show_text("the rest", far, 100, 0);
	SHOW("sendto", rsendto(near, "x", 1, 0, address(host, 1), sizeof(struct sockaddr_in)));
}

static int send_near(void)
{
	send_pattern(near, bulk);
	return 0;
}

static int send_far(void)
{
	send_pattern(far, bulk);
	return 0;
}

static void each_way(const char *label, size_t len, void (*prepare)(int fd))
{
	struct background sender;
	join_sockets(prepare);
	bulk = len;
	start_call(&sender, send_near);
	bool there = receive_pattern(far, len) && ended_within(&sender, WAIT_MS);
	start_call(&sender, send_far);
	fact(label, there && receive_pattern(near, len) && ended_within(&sender, WAIT_MS));
}

static void small_buffers(int fd)
{
	MUST(!set_option(fd, SOL_SOCKET, SO_SNDBUF, 2500) && !set_option(fd, SOL_SOCKET, SO_RCVBUF, 3001));
}

static void little_inline(int fd)
{
	MUST(!set_option(fd, SOL_RDMA, RDMA_INLINE, 4) && !set_option(fd, SOL_RDMA, RDMA_SQSIZE, 16));
}

SCENARIO(bulk_data, ANY)
{
	each_way("intact", 1000000, NULL);
	each_way("intact through small buffers", 200000, small_buffers);
	each_way("intact with little inline", 300000, little_inline);
}

SCENARIO(full_buffers, ANY)
{
	join_sockets(NULL);
	size_t sent = fill(near);
	fact("it takes no more than the receiver's buffer", sent <= (size_t)option(far, SOL_SOCKET, SO_RCVBUF));
	SHOW("one more", rsend(near, "x", 1, MSG_DONTWAIT));
	drain(far, sent);
	show_text("all read", far, 100, MSG_DONTWAIT);
	show_poll("sender", near, POLLOUT, WAIT_MS);
	send_text(near, "more");
	show_text("receiver", far, 100, 0);
}

SCENARIO(poll_and_select_with_a_pipe, ANY)
{
	int pipe_ends[2];
	fd_set read_set, write_set;
	MUST(!pipe(pipe_ends));
	join_sockets(NULL);
	struct pollfd fds[] = {{.fd = far, .events = POLLIN}, {.fd = pipe_ends[0], .events = POLLIN},
			       {.fd = listening, .events = POLLIN}};
	SHOW("quiet", rpoll(fds, COUNT(fds), 0));
	MUST(write(pipe_ends[1], "x", 1) == 1);
	SHOW("the pipe", rpoll(fds, COUNT(fds), WAIT_MS));
	send_text(near, "x");
	MUST(poll_socket(far, POLLIN, WAIT_MS));
	SHOW("both", rpoll(fds, COUNT(fds), -1));
	for (size_t i = 0; i < COUNT(fds); i++)
		show_events("entry", fds[i].revents);

	FD_ZERO(&read_set);
	FD_ZERO(&write_set);
	FD_SET(near, &write_set);
	FD_SET(near, &read_set);
	for (size_t i = 0; i < COUNT(fds); i++)
		FD_SET(fds[i].fd, &read_set);
	SHOW("select", rselect(FD_SETSIZE, &read_set, &write_set, NULL, NULL));
	printf("read: server %d, pipe %d, listener %d, client %d; write: client %d\n", FD_ISSET(far, &read_set),
	       FD_ISSET(pipe_ends[0], &read_set), FD_ISSET(listening, &read_set), FD_ISSET(near, &read_set),
	       FD_ISSET(near, &write_set));
	FD_ZERO(&read_set);
	FD_SET(near, &read_set);
	SHOW("select, quiet", rselect(near + 1, &read_set, NULL, NULL, &(struct timeval){0}));
	fact("the set is empty", !FD_ISSET(near, &read_set));
}

static int receive_far(void)
{
	char text[16];
	return rrecv(far, text, sizeof text, 0);
}

static void do_nothing(int signal)
{
	(void)signal;
}

SCENARIO(signal_during_a_receive, ANY)
{
	struct background call;
	join_sockets(NULL);
	MUST(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing}, NULL));
	start_call(&call, receive_far);
	show_interrupted("interrupted", &call);

	MUST(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing, .sa_flags = SA_RESTART}, NULL));
	start_call(&call, receive_far);
	MUST(!pthread_kill(call.thread, SIGUSR1));
	show_call("with SA_RESTART", &call, QUIET_MS);
	send_text(near, "data");
	show_call("then", &call, WAIT_MS);
}

static void two_mappings(int fd)
{
	MUST(!set_option(fd, SOL_RDMA, RDMA_IOMAPSIZE, 2));
}

SCENARIO(mapped_buffers, ANY)
{
	static char first[100000], second[64], third[64], source[sizeof first];
	join_sockets(two_mappings);
	SHOW("to read", riomap(far, first, sizeof first, PROT_READ, 0, 0));
	SHOW("at 4096", riomap(far, first, sizeof first, PROT_WRITE, 0, 4096));
	off_t chosen = riomap(far, second, sizeof second, PROT_WRITE, 0, -1);
	fact("without an offset it is at its address", chosen == (off_t)(uintptr_t)second);
	SHOW("one too many", riomap(far, third, sizeof third, PROT_WRITE, 0, 0));
	SHOW("for local use", riomap(far, third, sizeof third, PROT_NONE, 0, 7));
	send_text(far, "mapped");
	show_text("client", near, 100, 0);

	memset(source, 'm', sizeof source);
	SHOW("write", riowrite(near, source, sizeof source - 2, 4097, 0));
	SHOW("write", riowrite(near, "direct", 6, chosen, 0));
	SHOW("where nothing is mapped", riowrite(near, "lost", 4, 0, 0));
	send_text(near, "written");
	show_text("server", far, 100, 0);
	fact("just those bytes", !first[0] && filled_with(first + 1, 'm', sizeof first - 2) && !first[sizeof first - 1]);
	printf("second: \"%s\"\n", second);
	SHOW("unmap a part", riounmap(far, second, 1));
	SHOW("unmap", riounmap(far, second, sizeof second));
	SHOW("its place is free", riomap(far, third, sizeof third, PROT_WRITE, 0, 0));
}
