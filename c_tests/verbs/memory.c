/* Memory regions, their re-registration, and memory windows. */
#include <sys/mman.h>

#include "connect.h"

SCENARIO(region_fields, ANY)
{
	open_device(&client);
	struct ibv_mr *a = region(&client, full_access(&client)), *b = region(&client, full_access(&client));
	fact("has its range and PD", a->addr == client.buf && a->length == sizeof client.buf && a->pd == client.pd &&
	     a->context == client.verbs);
	fact("the same memory gets other keys", a->lkey != b->lkey && a->rkey != b->rkey);
}

SCENARIO(access_flags, ANY)
{
	open_device(&client);
	SHOW_POINTER("none", ibv_reg_mr(client.pd, client.buf, 64, 0));
	SHOW_POINTER("remote write alone", ibv_reg_mr(client.pd, client.buf, 64, IBV_ACCESS_REMOTE_WRITE));
	SHOW_POINTER("atomic alone", ibv_reg_mr(client.pd, client.buf, 64, IBV_ACCESS_REMOTE_ATOMIC));
	SHOW_POINTER("an optional flag", ibv_reg_mr(client.pd, client.buf, 64, IBV_ACCESS_RELAXED_ORDERING));
	SHOW_POINTER("an unknown flag", ibv_reg_mr(client.pd, client.buf, 64, 1 << 15));
	SHOW_POINTER("on demand", ibv_reg_mr(client.pd, client.buf, 64, IBV_ACCESS_ON_DEMAND));
}

SCENARIO(memory_that_cannot_be_registered, ANY)
{
	size_t page = getpagesize();
	char *pages = mmap(NULL, 3 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	open_device(&client);
	MUST(pages != MAP_FAILED && !mprotect(pages + page, page, PROT_NONE));
	SHOW_POINTER("read-only, for reading", ibv_reg_mr(client.pd, pages, page, IBV_ACCESS_REMOTE_READ));
	SHOW_POINTER("read-only, for writing", ibv_reg_mr(client.pd, pages, page, IBV_ACCESS_LOCAL_WRITE));
	MUST(!munmap(pages + page, page));
	SHOW_POINTER("with a hole", ibv_reg_mr(client.pd, pages, 3 * page, 0));
	SHOW_POINTER("at NULL", ibv_reg_mr(client.pd, NULL, page, 0));
}

SCENARIO(ranges_are_judged_by_their_pages, IB_CM)
{
	char *page = mmap(NULL, getpagesize(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	open_device(&client);
	MUST(page != MAP_FAILED);
	SHOW_POINTER("empty, at a page's start", ibv_reg_mr(client.pd, page, 0, 0));
	SHOW_POINTER("iova at another place in its page", ibv_reg_mr_iova(client.pd, page + 8, 64, 0x10000, 0));
	SHOW_POINTER("empty, within a page", ibv_reg_mr(client.pd, page + 8, 0, 0));
	SHOW_POINTER("read-only, for windows", ibv_reg_mr(client.pd, page, 64, IBV_ACCESS_MW_BIND));
}

static void write_to(uint64_t address, uint32_t rkey, int len)
{
	post_send(&client, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {address, rkey}}, len);
	completion(&client);
}

SCENARIO(region_with_its_own_addresses, IB_CM)
{
	rc_pair();
	uint64_t base = 0x70000000 + (uintptr_t)server.buf % getpagesize();
	struct ibv_mr *mr = ibv_reg_mr_iova(server.pd, server.buf, 64, base, full_access(&server));
	MUST(mr);
	strcpy(client.buf, "by iova");
	write_to(base + 8, mr->rkey, 8);
	puts(server.buf + 8);
	write_to((uintptr_t)server.buf, mr->rkey, 8);
}

SCENARIO(reregister_access, IB_CM)
{
	rc_pair();
	struct ibv_mr *mr = region(&server, IBV_ACCESS_LOCAL_WRITE);
	SHOW("unknown flag", ibv_rereg_mr(mr, 1 << 10, NULL, NULL, 0, 0));
	SHOW("grant", ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, full_access(&server)));
	write_to((uintptr_t)server.buf, mr->rkey, 8);
	SHOW("revoke", ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
	write_to((uintptr_t)server.buf, mr->rkey, 8);
}

SCENARIO(reregister_range_and_pd, IB_CM)
{
	rc_pair();
	struct ibv_pd *first = ibv_alloc_pd(server.verbs);
	struct ibv_mr *mr = ibv_reg_mr(first, server.buf, 64, full_access(&server));
	SHOW("move", ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD, server.pd, server.buf + 64, 32, 0));
	fact("has the new range and PD", mr->addr == server.buf + 64 && mr->length == 32 && mr->pd == server.pd);
	SHOW_STATUS("free the first PD", ibv_dealloc_pd(first));
	write_to((uintptr_t)server.buf + 64, mr->rkey, 32);
	write_to((uintptr_t)server.buf, mr->rkey, 8);
}

#define WINDOW_START ((uintptr_t)server.buf + 100)

static struct ibv_mw_bind_info window_on(int region_access)
{
	return (struct ibv_mw_bind_info){region(&server, IBV_ACCESS_LOCAL_WRITE | region_access), WINDOW_START, 50, IBV_ACCESS_REMOTE_WRITE};
}

static struct ibv_mw *type_1_window(struct ibv_mw_bind_info info)
{
	struct ibv_mw *mw = ibv_alloc_mw(server.pd, IBV_MW_TYPE_1);
	MUST(mw && !ibv_bind_mw(server.qp, mw, &(struct ibv_mw_bind){.send_flags = IBV_SEND_SIGNALED, .bind_info = info}));
	completion(&server);
	return mw;
}

/* Returns the window's key. */
static uint32_t type_2_window(void)
{
	struct ibv_mw *mw = ibv_alloc_mw(server.pd, IBV_MW_TYPE_2);
	MUST(mw);
	uint32_t rkey = ibv_inc_rkey(mw->rkey);
	post_send(&server, (struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .bind_mw = {mw, rkey, window_on(IBV_ACCESS_MW_BIND)}}, 0);
	completion(&server);
	return rkey;
}

SCENARIO(window_grants_its_range, IB_CM)
{
	rc_pair();
	struct ibv_mw *mw = type_1_window(window_on(IBV_ACCESS_MW_BIND));
	write_to(WINDOW_START, mw->rkey, 50);
	write_to(WINDOW_START + 1, mw->rkey, 50);
}

SCENARIO(window_grants_its_access, IB_CM)
{
	rc_pair();
	struct ibv_mw *mw = type_1_window(window_on(IBV_ACCESS_MW_BIND | IBV_ACCESS_REMOTE_READ));
	post_send(&client, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_READ, .wr.rdma = {WINDOW_START, mw->rkey}}, 8);
	completion(&client);
}

SCENARIO(rebinding_retires_the_old_key, IB_CM)
{
	rc_pair();
	struct ibv_mw_bind again = {.send_flags = IBV_SEND_SIGNALED, .bind_info = window_on(IBV_ACCESS_MW_BIND)};
	struct ibv_mw *mw = type_1_window(again.bind_info);
	uint32_t old_key = mw->rkey;
	MUST(!ibv_bind_mw(server.qp, mw, &again));
	completion(&server);
	write_to(WINDOW_START, mw->rkey, 8);
	write_to(WINDOW_START, old_key, 8);
}

SCENARIO(window_needs_the_regions_consent, IB_CM)
{
	rc_pair();
	type_1_window(window_on(0));
	await_state(&server, IBV_QPS_ERR);
}

SCENARIO(window_holds_its_region, IB_CM)
{
	rc_pair();
	struct ibv_mw_bind_info info = window_on(IBV_ACCESS_MW_BIND);
	struct ibv_mw *mw = type_1_window(info);
	uint32_t rkey = mw->rkey;
	SHOW_STATUS("region", ibv_dereg_mr(info.mr));
	SHOW_STATUS("window", ibv_dealloc_mw(mw));
	SHOW_STATUS("region", ibv_dereg_mr(info.mr));
	write_to(WINDOW_START, rkey, 8);
}

SCENARIO(local_invalidate, IB_CM)
{
	rc_pair();
	uint32_t rkey = type_2_window();
	write_to(WINDOW_START, rkey, 8);
	post_send(&server, (struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = rkey}, 0);
	completion(&server);
	write_to(WINDOW_START, rkey, 8);
}

SCENARIO(send_with_invalidate, IB_CM)
{
	rc_pair();
	uint32_t rkey = type_2_window();
	post_recv(&server, 8);
	post_send(&client, (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = rkey}, 8);
	completion(&client);
	completion(&server);
	fact("the completion names the key", server.wc.wc_flags & IBV_WC_WITH_INV && server.wc.invalidated_rkey == rkey);
	write_to(WINDOW_START, rkey, 8);
}

SCENARIO(type_2_window_belongs_to_its_qp, IB_CM)
{
	rc_pair();
	uint32_t rkey = type_2_window();
	rc_pair();
	write_to(WINDOW_START, rkey, 8);
}
