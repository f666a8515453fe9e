/* Steps with rsockets. */
#include "sockets.h"

#define LONGEST_PIECE 100000

int listening = -1, near = -1, far = -1;

socklen_t length_of(const struct sockaddr *address)
{
	return address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

int socket_port(int fd)
{
	struct sockaddr_in6 own;
	MUST(!rgetsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}));
	return ntohs(own.sin6_port);
}

int bind_to(int fd, const char *text, int port)
{
	struct sockaddr *own = address(text, port);
	return rbind(fd, own, length_of(own));
}

int connect_to(int fd, const char *text, int port)
{
	struct sockaddr *peer = address(text, port);
	return rconnect(fd, peer, length_of(peer));
}

int set_option(int fd, int level, int name, int value)
{
	return rsetsockopt(fd, level, name, &value, sizeof value);
}

int option(int fd, int level, int name)
{
	int value = -1;
	return rgetsockopt(fd, level, name, &value, &(socklen_t){sizeof value}) ? -1 : value;
}

void stop_blocking(int fd)
{
	MUST(!rfcntl(fd, F_SETFL, O_NONBLOCK));
}

int bound_socket(const char *text, int type)
{
	int fd = rsocket(address(text, 0)->sa_family, type, 0);
	MUST(fd >= 0 && !bind_to(fd, text, 0));
	return fd;
}

int start_listening(const char *text)
{
	listening = bound_socket(text, SOCK_STREAM);
	MUST(!rlisten(listening, 8));
	return socket_port(listening);
}

void join_sockets(void (*prepare)(int fd))
{
	int port = start_listening(host);
	MUST((near = rsocket(AF_INET, SOCK_STREAM, 0)) >= 0);
	if (prepare) {
		prepare(listening);
		prepare(near);
	}
	MUST(!connect_to(near, host, port));
	MUST((far = raccept(listening, NULL, NULL)) >= 0);
}

int poll_socket(int fd, int events, int ms)
{
	struct pollfd entry = {.fd = fd, .events = events};
	MUST(rpoll(&entry, 1, ms) >= 0);
	return entry.revents;
}

void show_events(const char *label, unsigned events)
{
	static const struct {
		unsigned bit;
		const char *name;
	} names[] = {{POLLIN, "IN"},   {POLLOUT, "OUT"}, {POLLRDHUP, "RDHUP"},
		     {POLLERR, "ERR"}, {POLLHUP, "HUP"}, {POLLNVAL, "NVAL"}};
	printf("%s:", label);
	for (size_t i = 0; i < COUNT(names); i++)
		if (events & names[i].bit)
			printf(" %s", names[i].name);
	puts(events ? "" : " nothing");
}

void show_poll(const char *label, int fd, int events, int ms)
{
	show_events(label, poll_socket(fd, events, ms));
}

void send_text(int fd, const char *text)
{
	MUST(rsend(fd, text, strlen(text), 0) == (ssize_t)strlen(text));
}

void show_text(const char *label, int fd, size_t len, int flags)
{
	char text[256];
	MUST(len <= sizeof text);
	errno = 0;
	int received = rrecv(fd, text, len, flags);
	if (received > 0)
		printf("%s: \"%.*s\"\n", label, received, text);
	else
		show_result(label, received);
}

static char pattern_at(size_t place)
{
	return (uint32_t)place * 2654435761u >> 24;
}

static size_t piece_at(size_t turn, size_t left)
{
	static const size_t sizes[] = {1, 7, 64, 65, 1000, 2048, 4097, 30000, 3, LONGEST_PIECE};
	size_t size = sizes[turn % COUNT(sizes)];
	return size < left ? size : left;
}

void send_pattern(int fd, size_t len)
{
	char piece[LONGEST_PIECE];
	for (size_t done = 0, turn = 0; done < len; turn++) {
		size_t size = piece_at(turn, len - done);
		for (size_t i = 0; i < size; i++)
			piece[i] = pattern_at(done++);
		MUST(rsend(fd, piece, size, 0) == (ssize_t)size);
	}
}

bool receive_pattern(int fd, size_t len)
{
	char piece[LONGEST_PIECE];
	for (size_t done = 0, turn = 0; done < len; turn += 3) {
		ssize_t size = rrecv(fd, piece, piece_at(turn, len - done), 0);
		if (size <= 0)
			return false;
		for (ssize_t i = 0; i < size; i++)
			if (piece[i] != pattern_at(done++))
				return false;
	}
	return true;
}

size_t fill(int fd)
{
	static const char zeros[8192];
	size_t total = 0;
	while (poll_socket(fd, POLLOUT, total ? QUIET_MS : WAIT_MS)) {
		ssize_t sent = rsend(fd, zeros, sizeof zeros, MSG_DONTWAIT);
		MUST(sent > 0);
		total += sent;
	}
	return total;
}

void drain(int fd, size_t len)
{
	char piece[8192];
	while (len) {
		ssize_t received = rrecv(fd, piece, len < sizeof piece ? len : sizeof piece, 0);
		MUST(received > 0);
		len -= received;
	}
}
