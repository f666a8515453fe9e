/* The iWARP port's handshake and its use of TCP, seen by a peer on a plain socket. */
#include <sys/resource.h>
#include <time.h>

#include "mpa.h"
#include "process.h"

#define OURS (IWARP | BUILT_IN)
enum { PEER_TO_PEER = 0x8000, READY_BY_SEND = 0x4000, READY_BY_WRITE = 0x8000, READY_BY_READ = 0x4000 };

static void accept_request(void)
{
	event(&listener);
	printf("  responder_resources %d initiator_depth %d\n", listener.last.param.conn.responder_resources,
	       listener.last.param.conn.initiator_depth);
	make_qp(&server);
	post_recv(&server, 64);
	MUST(!rdma_accept(server.id, params("yes", 3)));
}

/* Has the client connect to the peer, and returns the peer's socket. */
static int called(void)
{
	int port, listening = tcp_listen(&port);
	dial(&client, address(host, port));
	int fd = tcp_accept(listening);
	show_frame(fd);
	close(listening);
	return fd;
}

static void send_text(struct end *e, const char *text)
{
	strcpy(e->buf, text);
	post_send(e, SEND, strlen(text));
}

SCENARIO(mpa_revision_1_initiator_byte_by_byte, OURS)
{
	static const char request[] = MPA_REQUEST "\0\1\0\2hi";
	int fd = tcp_connect(listen_on(RDMA_PS_TCP));
	for (size_t i = 0; i < sizeof request - 1; i++)
		tcp_send(fd, request + i, 1);
	accept_request();
	event(&server);
	show_frame(fd);
	struct segment *s = framed(untagged(RDMAP_SEND, 0, 1, "first"));
	for (size_t i = 0; i < s->len; i++)
		tcp_send(fd, s->bytes + i, 1);
	completion(&server);
	send_text(&server, "second");
	show_segment(fd);
	close(fd);
	event(&server);
}

SCENARIO(mpa_revision_1_responder, OURS)
{
	int fd = called();
	send_frame(fd, MPA_REPLY, MPA_CRC, 1, "yes", 3);
	event(&client);
	send_text(&client, "first");
	show_segment(fd);
	MUST(!rdma_disconnect(client.id));
	event(&client);
	show_stream(fd, WAIT_MS);
}

SCENARIO(mpa_responder_speaks_first_in_the_end, OURS)
{
	int fd = tcp_connect(listen_on(RDMA_PS_TCP));
	send_enhanced(fd, MPA_REQUEST, 1, 3);
	long start = now_ms();
	accept_request();
	send_text(&server, "first");
	show_frame(fd);
	show_segment(fd);
	fact("it gave the initiator time", now_ms() - start > 100);
}

static void peer_to_peer(uint16_t ird, uint16_t ord, struct segment *(*ready)(void))
{
	int fd = tcp_connect(listen_on(RDMA_PS_TCP));
	send_enhanced(fd, MPA_REQUEST, PEER_TO_PEER | ird | 1, ord | 3);
	accept_request();
	send_text(&server, "first");
	show_frame(fd);
	show_stream(fd, QUIET_MS);
	no_event(&server);
	send_segment(fd, ready());
	event(&server);
	show_segment(fd);
	if (ord == READY_BY_READ)
		show_segment(fd);
	completion(&server);
	send_segment(fd, untagged(RDMAP_SEND, 0, ird == READY_BY_SEND ? 2 : 1, "second"));
	completion(&server);
}

static struct segment *empty_write(void) { return tagged(RDMAP_WRITE, 1, 0, ""); }
static struct segment *empty_read(void) { return read_request(1, 1, 0, 0); }
static struct segment *empty_send(void) { return untagged(RDMAP_SEND, 0, 1, ""); }
SCENARIO(mpa_ready_by_write, OURS) { peer_to_peer(0, READY_BY_WRITE, empty_write); }
SCENARIO(mpa_ready_by_read, OURS) { peer_to_peer(0, READY_BY_READ, empty_read); }
SCENARIO(mpa_ready_by_send, OURS) { peer_to_peer(READY_BY_SEND, 0, empty_send); }

SCENARIO(mpa_responder_chooses_a_read, OURS)
{
	int fd = called();
	send_enhanced(fd, MPA_REPLY, PEER_TO_PEER | 1, READY_BY_READ | 1);
	event(&client);
	show_segment(fd);
	send_segment(fd, tagged(RDMAP_RESPONSE, 1, 0, ""));
	post_send(&client, remote(IBV_WR_RDMA_READ, &client), 5);
	show_segment(fd);
}

/* siw can miss the first, and reads it only when more comes. */
SCENARIO(mpa_ready_message_is_repeated, OURS)
{
	int fd = called();
	send_enhanced(fd, MPA_REPLY, PEER_TO_PEER | 1, READY_BY_WRITE | 1);
	event(&client);
	show_segment(fd);
	show_segment(fd);
	send_text(&client, "first");
	show_segment(fd);
}

SCENARIO(mpa_markers_demanded_by_the_initiator, OURS)
{
	int fd = tcp_connect(listen_on(RDMA_PS_TCP));
	send_frame(fd, MPA_REQUEST, MPA_MARKERS | MPA_CRC, 1, "", 0);
	show_frame(fd);
	show_stream(fd, WAIT_MS);
	no_event(&listener);
}

SCENARIO(mpa_replies_that_make_no_connection, OURS)
{
	int fd = called();
	muted++;
	for (int reply = 0; reply < 6; reply++) {
		if (reply == 0)
			send_frame(fd, MPA_REPLY, MPA_MARKERS | MPA_CRC, 1, "", 0);
		else if (reply == 1)
			send_frame(fd, MPA_REPLY, MPA_REJECT, 1, "busy", 4);
		else if (reply == 2)
			tcp_send(fd, "HTTP/1.1 400\r\n", 14);
		else if (reply == 3)
			shutdown(fd, SHUT_WR);
		else if (reply == 4)
			send_enhanced(fd, MPA_REPLY, 1, 1000);
		else
			send_enhanced(fd, MPA_REPLY, PEER_TO_PEER | READY_BY_SEND, 0);
		muted--;
		event(&client);
		if (reply >= 4)
			show_segment(fd);
		show_stream(fd, WAIT_MS);
		muted++;
		fd = called();
	}
}

SCENARIO(mpa_requests_that_make_no_sense, OURS)
{
	static const char too_much[513];
	int port = listen_on(RDMA_PS_TCP), fds[4];
	for (size_t i = 0; i < COUNT(fds); i++)
		fds[i] = tcp_connect(port);
	tcp_send(fds[0], "GET /\r\n", 7);
	send_frame(fds[1], MPA_REQUEST, MPA_CRC, 3, "", 0);
	send_frame(fds[2], MPA_REQUEST, MPA_CRC, 1, too_much, sizeof too_much);
	send_frame(fds[3], MPA_REQUEST, MPA_ENHANCED, 2, "x", 1);
	for (size_t i = 0; i < COUNT(fds); i++)
		show_stream(fds[i], WAIT_MS);
	no_event(&listener);
}

SCENARIO(mpa_reject_ends_in_order_and_outlives_its_id, OURS)
{
	int fd = tcp_connect(listen_on(RDMA_PS_TCP));
	send_frame(fd, MPA_REQUEST, MPA_CRC, 1, "", 0);
	event(&listener);
	MUST(!rdma_reject(server.id, "busy", 4));
	MUST(!rdma_destroy_id(server.id) && !rdma_destroy_id(listener.id));
	send_segment(fd, untagged(RDMAP_SEND, 0, 1, "too eager"));
	show_frame(fd);
	show_stream(fd, WAIT_MS);
}

SCENARIO(mpa_initiator_leaves_before_the_answer, OURS)
{
	int fd = tcp_connect(listen_on(RDMA_PS_TCP));
	send_frame(fd, MPA_REQUEST, MPA_CRC, 1, "", 0);
	event(&listener);
	shutdown(fd, SHUT_WR);
	show_stream(fd, WAIT_MS);
	make_qp(&server);
	SHOW("accept", rdma_accept(server.id, PLAIN));
}

SCENARIO(mpa_silent_peers_time_out, OURS)
{
	int port = listen_on(RDMA_PS_TCP), silent = tcp_connect(port), unready = tcp_connect(port);
	send_enhanced(unready, MPA_REQUEST, PEER_TO_PEER | 1, READY_BY_WRITE | 1);
	accept_request();
	show_frame(unready);
	int mute = called();
	show_stream(silent, 2 * WAIT_MS);
	event(&server);
	show_stream(unready, WAIT_MS);
	event(&client);
	show_stream(mute, WAIT_MS);
}

SCENARIO(mpa_flood_of_silent_peers_holds_nobody_up, OURS)
{
	enum { FLOOD = 600, LIMIT = 256, SPARE = 16 };
	int port = listen_on(RDMA_PS_TCP), before = open_descriptors(), first = tcp_connect(port);
	for (int i = 1; i < FLOOD; i++)
		tcp_connect(port);
	dial(&client, address(host, port));
	event(&listener);
	accepted(PLAIN);
	exchange(&client, &server);
	fact("within the limit", open_descriptors() - before <= FLOOD + LIMIT + SPARE);
	show_stream(first, QUIET_MS);
}

static long cpu_ms(void)
{
	struct timespec used;
	MUST(!clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used));
	return used.tv_sec * 1000 + used.tv_nsec / 1000000;
}

SCENARIO(mpa_listener_out_of_descriptors_rests_and_recovers, OURS)
{
	struct rlimit limit;
	int port = listen_on(RDMA_PS_TCP), fd = socket(AF_INET, SOCK_STREAM, 0), last = -1;
	MUST(!getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = 64;
	MUST(!setrlimit(RLIMIT_NOFILE, &limit));
	for (int next; (next = dup(fd)) >= 0;)
		last = next;
	MUST(!connect(fd, address(host, port), sizeof(struct sockaddr_in)));
	send_frame(fd, MPA_REQUEST, MPA_CRC, 1, "", 0);
	long before = cpu_ms();
	event_within(&listener, 1000);
	fact("it does not spin", cpu_ms() - before < 100);
	close_range(last - 8, last, 0);
	event(&listener);
}
