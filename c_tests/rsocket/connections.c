/* Making, configuring and ending streams. */
#include "sockets.h"

static void show_ends(const char *text)
{
	struct sockaddr_storage peer, own;
	socklen_t len = sizeof peer;
	int port = start_listening(text);
	near = rsocket(address(text, 0)->sa_family, SOCK_STREAM, 0);
	SHOW("connect", connect_to(near, text, port));
	SHOW("connect again", connect_to(near, text, port));
	MUST((far = raccept(listening, (struct sockaddr *)&peer, &len)) >= 0);
	printf("accepted from %s, %u bytes\n", address_text((struct sockaddr *)&peer), len);
	MUST(!rgetsockname(near, (struct sockaddr *)&own, &len));
	fact("which is the client's own address", !memcmp(&own, &peer, len));
	MUST(!rgetpeername(near, (struct sockaddr *)&peer, &len));
	MUST(!rgetsockname(far, (struct sockaddr *)&own, &len));
	fact("the client's peer is the server", !memcmp(&own, &peer, len) && socket_port(far) == port);
	send_text(near, "ping");
	show_text("server", far, 100, 0);
	send_text(far, "pong");
	show_text("client", near, 100, 0);
	SHOW("close", rclose(near) | rclose(far) | rclose(listening));
}

SCENARIO(connect_and_accept, ANY)
{
	show_ends(host);
	show_ends(HOST6);
}

SCENARIO(refusals, ANY)
{
	SHOW("AF_UNIX", rsocket(AF_UNIX, SOCK_STREAM, 0));
	SHOW("SOCK_RAW", rsocket(AF_INET, SOCK_RAW, 0));
	SHOW("a stream over UDP", rsocket(AF_INET, SOCK_STREAM, IPPROTO_UDP));
	int port = start_listening(host);
	SHOW("listen again", rlisten(listening, 1));
	SHOW("listen on an ordinary descriptor", rlisten(STDOUT_FILENO, 1));
	near = rsocket(AF_INET, SOCK_STREAM, 0);
	SHOW("a port in use", bind_to(near, host, port));
	SHOW("accept without listening", raccept(near, NULL, NULL));
	show_poll("a new socket", near, POLLIN | POLLOUT, 0);
	SHOW("no listener", connect_to(near, host, UNUSED_PORT));
	SHOW("and again", connect_to(near, host, port));
	SHOW("close", rclose(near));
	SHOW("afterwards", rlisten(near, 1));
}

SCENARIO(connect_without_blocking, ANY)
{
	int port = start_listening(host);
	stop_blocking(listening);
	SHOW("accept", raccept(listening, NULL, NULL));
	show_poll("listener", listening, POLLIN, 0);
	near = rsocket(AF_INET, SOCK_STREAM, 0);
	stop_blocking(near);
	fact("the flag reads back", rfcntl(near, F_GETFL) == O_NONBLOCK);
	SHOW("connect", connect_to(near, host, port));
	show_poll("client", near, POLLIN | POLLOUT, WAIT_MS);
	SHOW_STATUS("its error", option(near, SOL_SOCKET, SO_ERROR));
	show_poll("listener", listening, POLLIN, WAIT_MS);
	MUST((far = raccept(listening, NULL, NULL)) >= 0);
	fact("the new socket blocks", rfcntl(far, F_GETFL) == 0);
	show_text("nothing yet", near, 100, 0);

	int refused = rsocket(AF_INET, SOCK_STREAM, 0);
	stop_blocking(refused);
	MUST(connect_to(refused, host, UNUSED_PORT) == -1);
	show_poll("no listener", refused, POLLIN | POLLOUT, WAIT_MS);
	SHOW_STATUS("its error", option(refused, SOL_SOCKET, SO_ERROR));
	SHOW_STATUS("once taken", option(refused, SOL_SOCKET, SO_ERROR));
}

SCENARIO(half_close, ANY)
{
	join_sockets(NULL);
	send_text(near, "question");
	SHOW("shutdown", rshutdown(near, SHUT_WR));
	show_text("server", far, 100, MSG_WAITALL);
	show_text("then", far, 100, 0);
	show_poll("server", far, POLLIN | POLLOUT, 0);
	send_text(far, "answer");
	show_text("client", near, 100, 0);
	SHOW("close", rclose(far));
	show_text("then", near, 100, 0);
	fact("the client has hung up", poll_socket(near, POLLIN, 0) == (POLLIN | POLLHUP));
	SHOW("close", rclose(near));
}

static void say_goodbye(void)
{
	tell(start_listening(host));
	MUST((far = raccept(listening, NULL, NULL)) >= 0);
	hear();
	send_text(far, "goodbye");
	MUST(!rclose(far));
}

SCENARIO(data_outlives_its_sender, ANY)
{
	pid_t child = spawn(say_goodbye);
	near = rsocket(AF_INET, SOCK_STREAM, 0);
	MUST(!connect_to(near, host, hear()));
	tell(0);
	await_exit(child);
	show_text("after its exit", near, 4, 0);
	show_text("the rest", near, 100, MSG_WAITALL);
	show_text("then", near, 100, 0);
	SHOW("close", rclose(near));
}

static void show_sizes(const char *label, int fd)
{
	printf("%s: buffers %d %d, queues %d %d, mappings %d\n", label, option(fd, SOL_SOCKET, SO_SNDBUF),
	       option(fd, SOL_SOCKET, SO_RCVBUF), option(fd, SOL_RDMA, RDMA_SQSIZE),
	       option(fd, SOL_RDMA, RDMA_RQSIZE), option(fd, SOL_RDMA, RDMA_IOMAPSIZE));
}

static void choose_sizes(int fd)
{
	MUST(!set_option(fd, SOL_SOCKET, SO_SNDBUF, 100) && !set_option(fd, SOL_SOCKET, SO_RCVBUF, 5000));
	MUST(!set_option(fd, SOL_RDMA, RDMA_SQSIZE, 1) && !set_option(fd, SOL_RDMA, RDMA_RQSIZE, 100));
	MUST(!set_option(fd, SOL_RDMA, RDMA_IOMAPSIZE, 700));
}

SCENARIO(options, ANY)
{
	static const struct {
		const char *label;
		int level, name;
	} flags[] = {
		{"SO_REUSEADDR", SOL_SOCKET, SO_REUSEADDR}, {"SO_KEEPALIVE", SOL_SOCKET, SO_KEEPALIVE},
		{"SO_OOBINLINE", SOL_SOCKET, SO_OOBINLINE}, {"TCP_NODELAY", IPPROTO_TCP, TCP_NODELAY},
		{"IPV6_V6ONLY", IPPROTO_IPV6, IPV6_V6ONLY},
	};
	int fd = rsocket(AF_INET6, SOCK_STREAM, 0);
	for (size_t i = 0; i < COUNT(flags); i++) {
		int before = option(fd, flags[i].level, flags[i].name);
		MUST(!set_option(fd, flags[i].level, flags[i].name, 1));
		printf("%s: %d, then %d\n", flags[i].label, before, option(fd, flags[i].level, flags[i].name));
	}
	SHOW("TCP_KEEPIDLE of 0", set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 0));
	MUST(!set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 90));
	SHOW("TCP_KEEPIDLE", option(fd, IPPROTO_TCP, TCP_KEEPIDLE));
	SHOW("TCP_MAXSEG", option(fd, IPPROTO_TCP, TCP_MAXSEG));
	struct linger linger;
	MUST(!rgetsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){sizeof linger}));
	printf("SO_LINGER: %d %d\n", linger.l_onoff, linger.l_linger);
	SHOW("setting SO_MARK", set_option(fd, SOL_SOCKET, SO_MARK, 1));
	SHOW("reading SO_MARK", option(fd, SOL_SOCKET, SO_MARK));
	SHOW("F_DUPFD", rfcntl(fd, F_DUPFD, 0));
	SHOW("inline", option(fd, SOL_RDMA, RDMA_INLINE));
	show_sizes("defaults", fd);
	socklen_t len = 0;
	MUST(!rgetsockname(fd, NULL, &len));
	printf("its address takes %u bytes\n", len);

	join_sockets(choose_sizes);
	show_sizes("listener", listening);
	show_sizes("client", near);
	show_sizes("server", far);
	SHOW("a queue's size, too late", set_option(near, SOL_RDMA, RDMA_SQSIZE, 64));
	SHOW("a buffer's size, too late", set_option(near, SOL_SOCKET, SO_RCVBUF, 64));
	show_sizes("client", near);
}

SCENARIO(route_of_a_connection, IB_CM)
{
	struct ibv_path_data paths[2];
	socklen_t len = 8;
	join_sockets(NULL);
	SHOW("too little room", rgetsockopt(near, SOL_RDMA, RDMA_ROUTE, paths, &len));
	len = sizeof paths;
	SHOW("route", rgetsockopt(near, SOL_RDMA, RDMA_ROUTE, paths, &len));
	printf("paths: %zu, partition %#x\n", len / sizeof *paths, paths->path.pkey);
	fact("TCP_MAXSEG is its MTU", option(near, IPPROTO_TCP, TCP_MAXSEG) == 128 << (paths->path.mtu & 0x3f));
}
