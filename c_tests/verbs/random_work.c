/* Two processes post seeded random work to each other at once, and check its effects against a model.
 * WORK_SEED and WORK_ROUNDS choose another run. */
#include "two_processes.h"

enum { REQUESTS = 12, PIECES = 4, LONGEST = 3 << 20, AREA = 4 << 20, ROUND_BYTES = AREA - 4096 };

/* At one address in both processes. */
static struct {
	uint64_t counter;
	char source[AREA]; /* the same in both, and never changed */
	char board[AREA]; /* the peer's to write and read */
	char landing[2 * AREA]; /* takes this round's receives and responses */
} memory;
static struct ibv_mr *mr;
static uint32_t peer_key;

static struct {
	uint64_t peer_counter;
	char peer_board[AREA];
	char landing[2 * AREA];
	size_t landed;
} model;

/* Both processes draw every request, so each knows what the other sends. */
struct request {
	enum ibv_wr_opcode opcode;
	bool reads_board;
	uint32_t len, from, to;
};

static uint32_t below(unsigned *seed, uint32_t limit)
{
	return rand_r(seed) % limit;
}

static unsigned setting(const char *name, unsigned otherwise)
{
	const char *text = getenv(name);
	return text ? strtoul(text, NULL, 0) : otherwise;
}

static void draw(unsigned *seed, bool iwarp, struct request *requests)
{
	static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
		IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_ATOMIC_FETCH_AND_ADD};
	static const uint32_t limits[] = {1, 20, 100, 5000, 40000, 70000, 700000, LONGEST};
	uint32_t left = ROUND_BYTES;
	for (struct request *r = requests; r < requests + REQUESTS; r++) {
		r->opcode = opcodes[below(seed, iwarp ? 4 : COUNT(opcodes))];
		r->reads_board = below(seed, 2);
		uint32_t limit = limits[below(seed, COUNT(limits))];
		r->len = below(seed, limit < left ? limit : left);
		left -= r->len;
		r->from = below(seed, AREA - r->len);
		r->to = below(seed, AREA - r->len);
	}
}

/* Cuts `len` bytes from `start` into at most `most` entries, `gap` bytes apart. */
static int cut(unsigned *seed, char *start, uint32_t len, int gap, int most, struct ibv_sge *list)
{
	int count = 1 + below(seed, most);
	for (int i = 0; i < count; i++) {
		uint32_t piece = i == count - 1 ? len : below(seed, len + 1);
		list[i] = (struct ibv_sge){(uintptr_t)start, piece, mr->lkey};
		start += piece + gap;
		len -= piece;
	}
	return count;
}

/* A scatter list in the landing area, where the model then expects `bytes`. */
static int land(unsigned *seed, const void *bytes, uint32_t len, int most, struct ibv_sge *list)
{
	int count = cut(seed, memory.landing + model.landed, len, 1, most, list);
	for (int i = 0; i < count; i++) {
		memcpy(model.landing + model.landed, bytes, list[i].length);
		bytes = (const char *)bytes + list[i].length;
		model.landed += list[i].length + 1;
	}
	return count;
}

static bool needs_receive(const struct request *r)
{
	return r->opcode == IBV_WR_SEND || r->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static void post_receives(struct end *e, unsigned *seed, const struct request *theirs)
{
	struct ibv_sge list[PIECES];
	for (const struct request *r = theirs; r < theirs + REQUESTS; r++) {
		int count = r->opcode == IBV_WR_SEND ? land(seed, memory.source + r->from, r->len, PIECES, list) : 0;
		MUST(!needs_receive(r) || !try_recv_list(e, list, count));
	}
}

/* Only a fence keeps a WRITE from changing what an earlier READ returns. */
static void post_request(struct end *e, unsigned *seed, const struct request *r, bool *needs_fence)
{
	struct ibv_send_wr wr = {.opcode = r->opcode, .imm_data = r->to,
		.wr.rdma = {(uintptr_t)memory.board + r->to, peer_key}};
	struct ibv_sge list[PIECES];
	int count;
	if (r->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = (uintptr_t)&memory.counter;
		wr.wr.atomic.compare_add = r->len;
		wr.wr.atomic.rkey = peer_key;
		count = land(seed, &model.peer_counter, 8, 1, list);
		model.peer_counter += r->len;
	} else if (r->opcode == IBV_WR_RDMA_READ) {
		const char *bytes = r->reads_board ? model.peer_board : memory.source;
		wr.wr.rdma.remote_addr = (uintptr_t)(r->reads_board ? memory.board : memory.source) + r->from;
		count = land(seed, bytes + r->from, r->len, is_iwarp(e->verbs) ? 1 : PIECES, list);
		*needs_fence |= r->reads_board;
	} else {
		count = cut(seed, memory.source + r->from, r->len, 0, PIECES, list);
		wr.send_flags = r->len <= INLINE_SIZE && below(seed, 2) ? IBV_SEND_INLINE : 0;
		if (r->opcode != IBV_WR_SEND) {
			memcpy(model.peer_board + r->to, memory.source + r->from, r->len);
			wr.send_flags |= *needs_fence ? IBV_SEND_FENCE : 0;
			*needs_fence = false;
		}
	}
	MUST(!try_send_list(e, wr, list, count));
}

/* Each queue must complete in order, and each receive as the peer's request says. */
static void await_round(struct end *e, uint64_t first_id, const struct request *theirs)
{
	const struct request *next = theirs, *end = theirs + REQUESTS;
	for (uint64_t id = first_id;;) {
		while (next < end && !needs_receive(next))
			next++;
		if (next == end && id == first_id + REQUESTS)
			return;
		succeed(e);
		if (!(e->wc.opcode & IBV_WC_RECV)) {
			MUST(e->wc.wr_id == id++);
			continue;
		}
		MUST(next < end && e->wc.byte_len == next->len);
		MUST(next->opcode == IBV_WR_SEND ? e->wc.opcode == IBV_WC_RECV : e->wc.imm_data == next->to);
		next++;
	}
}

static void play_round(struct end *e, unsigned *seed, const struct request *ours, const struct request *theirs)
{
	/* iWARP waits for no receive, and takes SQD for a close. */
	bool iwarp = is_iwarp(e->verbs), late = !iwarp && below(seed, 2), needs_fence = false;
	int drain_at = iwarp ? -1 : (int)below(seed, 3 * REQUESTS);
	if (!late)
		post_receives(e, seed, theirs);
	tell(0);
	hear();
	uint64_t first_id = e->posted + 1;
	for (int i = 0; i < REQUESTS; i++) {
		MUST(i != drain_at || !set_state(e, IBV_QPS_SQD));
		post_request(e, seed, &ours[i], &needs_fence);
	}
	usleep(below(seed, 2000));
	if (late)
		post_receives(e, seed, theirs);
	MUST(iwarp || !set_state(e, IBV_QPS_RTS));
	await_round(e, first_id, theirs);
}

static void play(struct end *e)
{
	unsigned shared_seed = setting("WORK_SEED", 1), own_seed = ~shared_seed - (e == &server);
	for (size_t at = 0; at < AREA; at += 2)
		memcpy(memory.source + at, &(uint16_t){rand_r(&shared_seed)}, 2);
	peer_key = swap_keys(mr = ibv_reg_mr(e->pd, &memory, sizeof memory, full_access(e)));
	MUST(is_iwarp(e->verbs) || !ibv_modify_qp(e->qp, &(struct ibv_qp_attr){.min_rnr_timer = 12}, IBV_QP_MIN_RNR_TIMER));
	for (unsigned round = setting("WORK_ROUNDS", 12); round; round--) {
		struct request requests[2][REQUESTS];
		draw(&shared_seed, is_iwarp(e->verbs), requests[0]);
		draw(&shared_seed, is_iwarp(e->verbs), requests[1]);
		play_round(e, &own_seed, requests[e == &server], requests[e != &server]);
		MUST(!memcmp(memory.landing, model.landing, sizeof model.landing));
		model.landed = 0;
	}
	struct request whole_board = {.opcode = IBV_WR_RDMA_READ, .reads_board = true, .len = AREA};
	post_request(e, &own_seed, &whole_board, &(bool){false});
	succeed(e);
	MUST(!memcmp(memory.landing, model.landing, sizeof model.landing));
	tell(0);
	hear();
}

static void play_server(void)
{
	accept_parent();
	play(&server);
}

static void play_both(void)
{
	pid_t child = connect_to_child(play_server);
	play(&client);
	await_exit(child);
	puts("both ends agree with the model");
}

SCENARIO(random_work, ANY | BUILT_IN)
{
	play_both();
}

SCENARIO(random_work_with_no_right_to_read_the_peer, IB_CM | BUILT_IN)
{
	forbid_reading_other_processes();
	play_both();
}
