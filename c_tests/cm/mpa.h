/* An iWARP peer on a plain TCP socket. It shares no code with the library, and can misbehave. */
#pragma once
#include "connect.h"

enum { MPA_MARKERS = 0x80, MPA_CRC = 0x40, MPA_REJECT = 0x20, MPA_ENHANCED = 0x10 };
#define MPA_REQUEST "MPA ID Req Frame"
#define MPA_REPLY "MPA ID Rep Frame"

enum rdmap_opcode { RDMAP_WRITE, RDMAP_READ, RDMAP_RESPONSE, RDMAP_SEND, RDMAP_TERMINATE = 7 };

/* One DDP segment, built or as it arrived. */
struct segment {
	size_t len;
	uint8_t bytes[1 << 16];
};

int tcp_connect(int port);
/* Listens on a free port of `host`, and stores that. */
int tcp_listen(int *port);
int tcp_accept(int listening);
void tcp_send(int fd, const void *bytes, size_t len);
/* Prints how the stream goes on: with more bytes, an orderly end, a reset, or silence. */
void show_stream(int fd, int ms);

void send_frame(int fd, const char *key, int flags, int revision, const void *data, size_t len);
/* Sends an enhanced frame with no private data. The words include their flag bits. */
void send_enhanced(int fd, const char *key, uint16_t ird, uint16_t ord);
void show_frame(int fd);

/* These return the same storage each time. */
struct segment *tagged(enum rdmap_opcode opcode, uint32_t stag, uint64_t offset, const char *text);
struct segment *untagged(enum rdmap_opcode opcode, uint32_t queue, uint32_t msn, const char *text);
struct segment *read_request(uint32_t msn, uint32_t stag, uint64_t offset, uint32_t len);
/* Takes the next FPDU, whose CRC must be right. */
struct segment *next_segment(int fd);

/* Frames the segment in place, so that `bytes` and `len` are an FPDU's. */
struct segment *framed(struct segment *s);
void send_segment(int fd, struct segment *s);
void show_segment(int fd);
