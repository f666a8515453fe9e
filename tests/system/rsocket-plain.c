/* An ordinary socket program, to be run under librspreload.so.
 *
 *   rsocket-plain stream|datagram|forking ADDRESS
 *
 * It is both ends: a server echoes what a client in another process sends. Each makes sure that its
 * socket has become an rsocket, since the preload falls back to TCP without a word. */
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/select.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(ok) ((ok) ? (void)0 : (perror(#ok), exit(1)))
#define ROUNDS 100
#define SOL_RDMA 0x10000

static struct sockaddr_in server = {.sin_family = AF_INET};
static int type;

static bool is_rsocket(int fd)
{
	return !getsockopt(fd, SOL_RDMA, 0, &(int){0}, &(socklen_t){sizeof(int)});
}

static void echo(int fd)
{
	char bytes[2000];
	for (;;) {
		struct sockaddr_in from;
		socklen_t from_len = sizeof from;
		MUST(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1) == 1);
		ssize_t len = recvfrom(fd, bytes, sizeof bytes, 0, (struct sockaddr *)&from, &from_len);
		MUST(len >= 0 && is_rsocket(fd));
		if (len == 0)
			break;
		MUST(len == (type == SOCK_STREAM ? write(fd, bytes, len) :
						   sendto(fd, bytes, len, 0, (struct sockaddr *)&from, from_len)));
	}
	MUST(!close(fd));
}

static void be_client(void)
{
	static char sent[ROUNDS * 500], got[sizeof sent];
	int fd = socket(AF_INET, type, 0);
	MUST(!connect(fd, (struct sockaddr *)&server, sizeof server));
	for (int round = 1; round <= ROUNDS; round++) {
		ssize_t len = round * (type == SOCK_STREAM ? 500 : 20);
		fd_set readable;
		memset(sent, round, len);
		MUST(send(fd, sent, len, 0) == len);
		FD_ZERO(&readable);
		FD_SET(fd, &readable);
		MUST(select(fd + 1, &readable, NULL, NULL, NULL) == 1);
		MUST(recv(fd, got, len, MSG_WAITALL) == len && !memcmp(sent, got, len));
	}
	MUST(is_rsocket(fd));
	MUST(type == SOCK_STREAM ? !shutdown(fd, SHUT_WR) && !read(fd, got, 1) : !send(fd, "", 0, 0));
	MUST(!close(fd));
}

int main(int argc, char **argv)
{
	int ready[2], status;
	MUST(argc == 3 && inet_pton(AF_INET, argv[2], &server.sin_addr) == 1 && !pipe(ready));
	type = strcmp(argv[1], "datagram") ? SOCK_STREAM : SOCK_DGRAM;
	if (!fork()) {
		MUST(read(ready[0], &server, sizeof server) == sizeof server);
		be_client();
		return 0;
	}
	int fd = socket(AF_INET, type, 0);
	MUST(!bind(fd, (struct sockaddr *)&server, sizeof server) && (type == SOCK_DGRAM || !listen(fd, 1)));
	MUST(!getsockname(fd, (struct sockaddr *)&server, &(socklen_t){sizeof server}));
	MUST(write(ready[1], &server, sizeof server) == sizeof server);
	MUST(type == SOCK_DGRAM || (fd = accept(fd, NULL, NULL)) >= 0);
	bool forking = !strcmp(argv[1], "forking");
	if (!forking || !fork()) {
		echo(fd);
		if (forking)
			return 0;
	}
	while (wait(&status) > 0)
		MUST(status == 0);
	return 0;
}
