/* Posting work from an end's buffer, and printing its completions. */
#include "work.h"

struct ibv_sge span(struct end *e, size_t offset, uint32_t len)
{
	return (struct ibv_sge){(uintptr_t)e->buf + offset, len, e->mr->lkey};
}

struct ibv_send_wr remote(enum ibv_wr_opcode opcode, struct end *target)
{
	struct ibv_send_wr wr = {.opcode = opcode};
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
		wr.wr.atomic.remote_addr = (uintptr_t)target->buf;
		wr.wr.atomic.rkey = target->mr->rkey;
	} else {
		wr.wr.rdma.remote_addr = (uintptr_t)target->buf;
		wr.wr.rdma.rkey = target->mr->rkey;
	}
	return wr;
}

struct ibv_send_wr datagram(struct end *e, struct ibv_ah_attr path, uint32_t qp_num, uint32_t qkey)
{
	struct ibv_ah *ah = ibv_create_ah(e->pd, &path);
	MUST(ah);
	return (struct ibv_send_wr){.opcode = IBV_WR_SEND, .wr.ud = {ah, qp_num, qkey}};
}

int try_recv_list(struct end *e, struct ibv_sge *list, int count)
{
	struct ibv_recv_wr wr = {.wr_id = ++e->posted, .sg_list = list, .num_sge = count}, *bad;
	return e->srq ? ibv_post_srq_recv(e->srq, &wr, &bad) : ibv_post_recv(e->qp, &wr, &bad);
}

int try_send_list(struct end *e, struct ibv_send_wr wr, struct ibv_sge *list, int count)
{
	struct ibv_send_wr *bad;
	wr.wr_id = ++e->posted;
	wr.sg_list = list;
	wr.num_sge = count;
	return ibv_post_send(e->qp, &wr, &bad);
}

int try_recv(struct end *e, int len)
{
	struct ibv_sge sge = span(e, 0, len);
	return try_recv_list(e, &sge, len > 0);
}

int try_send(struct end *e, struct ibv_send_wr wr, int len)
{
	struct ibv_sge sge = span(e, 0, len);
	return try_send_list(e, wr, &sge, len > 0);
}

void post_recv(struct end *e, int len)
{
	MUST(!(errno = try_recv(e, len)));
}

void post_send(struct end *e, struct ibv_send_wr wr, int len)
{
	MUST(!(errno = try_send(e, wr, len)));
}

bool poll_within(struct end *e, int ms)
{
	for (long end = now_ms() + ms;; usleep(1000)) {
		bool last_try = now_ms() >= end;
		int count = ibv_poll_cq(e->cq, 1, &e->wc);
		MUST(count >= 0);
		if (count || last_try)
			return count;
	}
}

void succeed(struct end *e)
{
	MUST(poll_within(e, WAIT_MS) && e->wc.status == IBV_WC_SUCCESS);
}

static void show_completion(struct end *e, int ms, bool numbered)
{
	const struct ibv_wc *wc = &e->wc;
	if (!poll_within(e, ms)) {
		printf("%s: no completion\n", e->name);
		return;
	}
	printf("%s: completion ", e->name);
	if (numbered)
		printf("%d ", (int)wc->wr_id);
	printf("%s", ibv_wc_status_str(wc->status));
	if (!wc->status)
		printf(", opcode %d", wc->opcode);
	if (!wc->status && wc->opcode & IBV_WC_RECV)
		printf(", %u bytes", wc->byte_len);
	if (!wc->status && wc->opcode & IBV_WC_RECV && wc->wc_flags & IBV_WC_WITH_IMM)
		printf(", immediate %u", ntohl(wc->imm_data));
	printf("\n");
}

void completion(struct end *e)
{
	show_completion(e, WAIT_MS / 2, false);
}

void completions(struct end *e, int count)
{
	while (count--)
		show_completion(e, WAIT_MS / 2, true);
}

void no_completion(struct end *e)
{
	show_completion(e, QUIET_MS, false);
}

void exchange(struct end *from, struct end *to)
{
	enum { LEN = 3000 };
	memset(from->buf, 'm', LEN);
	memset(to->buf, 0, LEN);
	post_recv(to, LEN);
	post_send(from, SEND, LEN);
	succeed(from);
	succeed(to);
	printf("%s to %s, ", from->name, to->name);
	fact("message intact", to->wc.byte_len == LEN && filled_with(to->buf, 'm', LEN));
}
