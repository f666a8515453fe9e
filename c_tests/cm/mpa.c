/* An iWARP peer on a plain TCP socket. */
#include "mpa.h"

#include <netinet/tcp.h>

enum { DDP_TAGGED = 0x80, DDP_LAST = 0x40, DDP_VERSION = 0x01, RDMAP_VERSION = 0x40 };
enum { KEY_LEN = 16, TAGGED_LEN = 14, UNTAGGED_LEN = 18 };

static struct segment storage;

int tcp_connect(int port)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	MUST(fd >= 0 && !connect(fd, address(host, port), sizeof(struct sockaddr_in)));
	MUST(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
	return fd;
}

int tcp_listen(int *port)
{
	struct sockaddr_in bound;
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	MUST(fd >= 0 && !bind(fd, address(host, 0), sizeof bound) && !listen(fd, 8));
	MUST(!getsockname(fd, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}));
	*port = ntohs(bound.sin_port);
	return fd;
}

int tcp_accept(int listening)
{
	MUST(readable(listening, WAIT_MS));
	return accept(listening, NULL, NULL);
}

void tcp_send(int fd, const void *bytes, size_t len)
{
	MUST(send(fd, bytes, len, MSG_NOSIGNAL) == (ssize_t)len);
}

static void tcp_receive(int fd, void *bytes, size_t len)
{
	MUST(!len || (readable(fd, WAIT_MS) && recv(fd, bytes, len, MSG_WAITALL) == (ssize_t)len));
}

void show_stream(int fd, int ms)
{
	if (!readable(fd, ms)) {
		puts("peer: silence");
		return;
	}
	ssize_t len = recv(fd, &(char){0}, 1, MSG_PEEK);
	printf("peer: %s\n", len > 0 ? "more bytes" : len == 0 ? "orderly end" : "reset");
}

static void put(struct segment *s, uint64_t value, int len)
{
	while (len--)
		s->bytes[s->len++] = value >> (8 * len);
}

static struct segment *append(struct segment *s, const void *bytes, size_t len)
{
	memcpy(s->bytes + s->len, bytes, len);
	s->len += len;
	return s;
}

static uint32_t get(const uint8_t *bytes, int len)
{
	uint32_t value = 0;
	while (len--)
		value = value << 8 | *bytes++;
	return value;
}

static struct segment *fresh(void)
{
	storage.len = 0;
	return &storage;
}

void send_frame(int fd, const char *key, int flags, int revision, const void *data, size_t len)
{
	struct segment *s = append(fresh(), key, KEY_LEN);
	put(s, flags, 1);
	put(s, revision, 1);
	put(s, len, 2);
	append(s, data, len);
	tcp_send(fd, s->bytes, s->len);
}

void send_enhanced(int fd, const char *key, uint16_t ird, uint16_t ord)
{
	send_frame(fd, key, MPA_CRC | MPA_ENHANCED, 2, (uint16_t[]){htons(ird), htons(ord)}, 4);
}

void show_frame(int fd)
{
	uint8_t fixed[KEY_LEN + 4], body[1 << 16], *data = body;
	tcp_receive(fd, fixed, sizeof fixed);
	int flags = fixed[KEY_LEN], len = get(fixed + KEY_LEN + 2, 2);
	tcp_receive(fd, body, len);
	SAY("peer: %.*s, revision %d%s%s%s", KEY_LEN, fixed, fixed[KEY_LEN + 1],
	    flags & MPA_MARKERS ? ", markers" : "", flags & MPA_CRC ? ", CRC" : "",
	    flags & MPA_REJECT ? ", reject" : "");
	if (flags & MPA_ENHANCED) {
		SAY(", IRD %#06x, ORD %#06x", get(body, 2), get(body + 2, 2));
		data += 4, len -= 4;
	}
	SAY(", data \"%.*s\"\n", len, data);
}

struct segment *tagged(enum rdmap_opcode opcode, uint32_t stag, uint64_t offset, const char *text)
{
	struct segment *s = fresh();
	put(s, DDP_TAGGED | DDP_LAST | DDP_VERSION, 1);
	put(s, RDMAP_VERSION | opcode, 1);
	put(s, stag, 4);
	put(s, offset, 8);
	return append(s, text, strlen(text));
}

struct segment *untagged(enum rdmap_opcode opcode, uint32_t queue, uint32_t msn, const char *text)
{
	struct segment *s = fresh();
	put(s, DDP_LAST | DDP_VERSION, 1);
	put(s, RDMAP_VERSION | opcode, 1);
	put(s, 0, 4);
	put(s, queue, 4);
	put(s, msn, 4);
	put(s, 0, 4);
	return append(s, text, strlen(text));
}

struct segment *read_request(uint32_t msn, uint32_t stag, uint64_t offset, uint32_t len)
{
	struct segment *s = untagged(RDMAP_READ, 1, msn, "");
	put(s, 0x1234, 4);
	put(s, 0, 8);
	put(s, len, 4);
	put(s, stag, 4);
	put(s, offset, 8);
	return s;
}

/* In the order in which its bytes are sent. */
static uint32_t crc32c(const uint8_t *bytes, size_t len)
{
	uint32_t crc = ~0u;
	while (len--) {
		crc ^= *bytes++;
		for (int bit = 0; bit < 8; bit++)
			crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
	}
	return __builtin_bswap32(~crc);
}

struct segment *framed(struct segment *s)
{
	size_t len = s->len;
	memmove(s->bytes + 2, s->bytes, len);
	s->len = 0;
	put(s, len, 2);
	s->len += len;
	put(s, 0, -s->len % 4);
	put(s, crc32c(s->bytes, s->len), 4);
	return s;
}

void send_segment(int fd, struct segment *s)
{
	framed(s);
	tcp_send(fd, s->bytes, s->len);
}

struct segment *next_segment(int fd)
{
	struct segment *s = fresh();
	tcp_receive(fd, s->bytes, 2);
	s->len = get(s->bytes, 2);
	size_t covered = (2 + s->len + 3) / 4 * 4;
	MUST(covered + 4 <= sizeof s->bytes);
	tcp_receive(fd, s->bytes + 2, covered + 2);
	MUST(get(s->bytes + covered, 4) == crc32c(s->bytes, covered));
	memmove(s->bytes, s->bytes + 2, s->len);
	return s;
}

void show_segment(int fd)
{
	static const char *const names[16] = {"Write", "Read Request", "Read Response", "Send", [7] = "Terminate"};
	const struct segment *s = next_segment(fd);
	int opcode = s->bytes[1] & 0xf, header = s->bytes[0] & DDP_TAGGED ? TAGGED_LEN : UNTAGGED_LEN;
	const uint8_t *payload = s->bytes + header;
	MUST(names[opcode]);
	printf("peer: %s", names[opcode]);
	if (header == UNTAGGED_LEN)
		printf(" %u on queue %u", get(s->bytes + 10, 4), get(s->bytes + 6, 4));
	if (opcode == RDMAP_TERMINATE)
		printf(", layer %d type %d code %d\n", payload[0] >> 4, payload[0] & 0xf, payload[1]);
	else if (opcode == RDMAP_READ)
		printf(", %u bytes\n", get(payload + 12, 4));
	else
		printf(", \"%.*s\"\n", (int)s->len - header, payload);
}
