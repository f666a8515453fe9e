/* Steps with rsockets. Those that set a scenario up print nothing. */
#pragma once
#include <fcntl.h>
#include <netinet/tcp.h>
#include <rdma/rsocket.h>

#include "connect.h"
#include "process.h"

/* The usual three: `near` connects to `listening`, which accepts `far`. */
extern int listening, near, far;

socklen_t length_of(const struct sockaddr *address);
int socket_port(int fd);
int bind_to(int fd, const char *text, int port);
int connect_to(int fd, const char *text, int port);
int set_option(int fd, int level, int name, int value);
int option(int fd, int level, int name);
void stop_blocking(int fd);

/* A socket on an address and a port of the library's choice. */
int bound_socket(const char *text, int type);
/* Starts `listening` and returns its port. */
int start_listening(const char *text);
/* Makes all three. `prepare`, unless NULL, sets options on the first two. */
void join_sockets(void (*prepare)(int fd));

/* What rpoll reports within `ms`; and the same, printed. */
int poll_socket(int fd, int events, int ms);
void show_poll(const char *label, int fd, int events, int ms);
void show_events(const char *label, unsigned events);

void send_text(int fd, const char *text);
/* Receives up to `len` bytes, and prints them or the error. */
void show_text(const char *label, int fd, size_t len, int flags);

/* Move `len` bytes, no two stretches of which are alike, in pieces of many sizes. */
void send_pattern(int fd, size_t len);
bool receive_pattern(int fd, size_t len);
/* Sends without blocking until there has been no room for a while. Returns how many bytes went. */
size_t fill(int fd);
/* Receives and drops that many bytes. */
void drain(int fd, size_t len);
