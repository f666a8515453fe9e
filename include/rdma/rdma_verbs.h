/* Made by tools/headers from cbindgen/rdma_verbs.h.in and the Rust sources. Edit those. */
/*
 * Verbs on the QP, SRQ and CQs of an id.
 *
 * Unless its comment says otherwise, a call returns 0, or -1 with errno set. The context of a work
 * request comes back as its completion's wr_id, and its flags are enum ibv_send_flags.
 */
#ifndef RDMA_VERBS_H
#define RDMA_VERBS_H

#include <assert.h>
#include <errno.h>
#include <string.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Makes an SRQ on the id's device, for the id's QP to use. A NULL `pd` means the id's.
 *
 * On an IBV_QPT_XRC_RECV id it is an XRC SRQ, with a CQ that is kept on the id.
 */
int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attr);

/**
 * `rdma_create_srq` with extended attributes, which must give the type.
 */
int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attr);

/**
 * Destroys the id's SRQ.
 */
void rdma_destroy_srq(struct rdma_cm_id *id);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

/** Turns a verb's "0, or the error number" into "0, or -1 with errno set". */
static inline int rdma_seterrno(int error)
{
    if (error == 0)
        return 0;
    errno = error;
    return -1;
}

/* The wirecm_* functions serve the others, and are not part of the interface. */

static inline struct ibv_mr *wirecm_register(struct rdma_cm_id *id, void *addr, size_t length,
                                             unsigned int remote_access)
{
    return ibv_reg_mr(id->pd, addr, length, IBV_ACCESS_LOCAL_WRITE | remote_access);
}

static inline struct ibv_sge wirecm_piece(void *addr, size_t length, const struct ibv_mr *mr)
{
    struct ibv_sge piece = {(uintptr_t)addr, (uint32_t)length, mr ? mr->lkey : 0};

    return piece;
}

static inline void wirecm_describe(struct ibv_send_wr *work, enum ibv_wr_opcode opcode,
                                   void *context, struct ibv_sge *sgl, int nsge, int flags)
{
    memset(work, 0, sizeof *work);
    work->opcode = opcode;
    work->send_flags = (unsigned int)flags;
    work->wr_id = (uintptr_t)context;
    work->num_sge = nsge;
    work->sg_list = sgl;
}

static inline int wirecm_post(struct rdma_cm_id *id, enum ibv_wr_opcode opcode, void *context,
                              struct ibv_sge *sgl, int nsge, int flags, uint64_t remote_addr,
                              uint32_t rkey)
{
    struct ibv_send_wr work, *refused;

    wirecm_describe(&work, opcode, context, sgl, nsge, flags);
    work.wr.rdma.rkey = rkey;
    work.wr.rdma.remote_addr = remote_addr;
    return rdma_seterrno(ibv_post_send(id->qp, &work, &refused));
}

/* It polls once more after arming the CQ: a completion in between raises no event. */
static inline int wirecm_await(struct ibv_cq *cq, struct ibv_comp_channel *channel,
                               struct ibv_wc *wc)
{
    int armed, found;

    for (armed = 0; (found = ibv_poll_cq(cq, 1, wc)) == 0; armed = !armed) {
        struct ibv_cq *woken;
        void *context;

        if (armed ? ibv_get_cq_event(channel, &woken, &context)
                  : rdma_seterrno(ibv_req_notify_cq(cq, 0)))
            return -1;
        if (armed)
            ibv_ack_cq_events(woken, 1);
    }
    return found > 0 ? found : rdma_seterrno(EIO);
}

/** Registers memory to send from and receive into. Returns NULL on failure. */
static inline struct ibv_mr *rdma_reg_msgs(struct rdma_cm_id *id, void *addr, size_t length)
{
    return wirecm_register(id, addr, length, 0);
}

/** The same, and the peer may read it. */
static inline struct ibv_mr *rdma_reg_read(struct rdma_cm_id *id, void *addr, size_t length)
{
    return wirecm_register(id, addr, length, IBV_ACCESS_REMOTE_READ);
}

/** The same, and the peer may write to it. */
static inline struct ibv_mr *rdma_reg_write(struct rdma_cm_id *id, void *addr, size_t length)
{
    return wirecm_register(id, addr, length, IBV_ACCESS_REMOTE_WRITE);
}

/** Undoes any of those. */
static inline int rdma_dereg_mr(struct ibv_mr *mr)
{
    return rdma_seterrno(ibv_dereg_mr(mr));
}

/** Posts a receive to the id's SRQ, or to its QP if it has none. */
static inline int rdma_post_recvv(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl,
                                  int nsge)
{
    struct ibv_recv_wr work = {(uintptr_t)context, NULL, sgl, nsge}, *refused;

    return rdma_seterrno(id->srq ? ibv_post_srq_recv(id->srq, &work, &refused)
                                 : ibv_post_recv(id->qp, &work, &refused));
}

/** Posts a SEND. */
static inline int rdma_post_sendv(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl,
                                  int nsge, int flags)
{
    return wirecm_post(id, IBV_WR_SEND, context, sgl, nsge, flags, 0, 0);
}

/** Posts a READ of the peer's memory. */
static inline int rdma_post_readv(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl,
                                  int nsge, int flags, uint64_t remote_addr, uint32_t rkey)
{
    return wirecm_post(id, IBV_WR_RDMA_READ, context, sgl, nsge, flags, remote_addr, rkey);
}

/** Posts a WRITE to the peer's memory. */
static inline int rdma_post_writev(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl,
                                   int nsge, int flags, uint64_t remote_addr, uint32_t rkey)
{
    return wirecm_post(id, IBV_WR_RDMA_WRITE, context, sgl, nsge, flags, remote_addr, rkey);
}

/** rdma_post_recvv for one buffer, which must lie within the region. */
static inline int rdma_post_recv(struct rdma_cm_id *id, void *context, void *addr, size_t length,
                                 struct ibv_mr *mr)
{
    struct ibv_sge piece = wirecm_piece(addr, length, mr);

    assert(length <= mr->length && piece.addr - (uintptr_t)mr->addr <= mr->length - length);
    return rdma_post_recvv(id, context, &piece, 1);
}

/** rdma_post_sendv for one buffer. With IBV_SEND_INLINE the region may be NULL. */
static inline int rdma_post_send(struct rdma_cm_id *id, void *context, void *addr, size_t length,
                                 struct ibv_mr *mr, int flags)
{
    struct ibv_sge piece = wirecm_piece(addr, length, mr);

    return rdma_post_sendv(id, context, &piece, 1, flags);
}

/** rdma_post_readv for one buffer. */
static inline int rdma_post_read(struct rdma_cm_id *id, void *context, void *addr, size_t length,
                                 struct ibv_mr *mr, int flags, uint64_t remote_addr, uint32_t rkey)
{
    struct ibv_sge piece = wirecm_piece(addr, length, mr);

    return rdma_post_readv(id, context, &piece, 1, flags, remote_addr, rkey);
}

/** rdma_post_writev for one buffer. With IBV_SEND_INLINE the region may be NULL. */
static inline int rdma_post_write(struct rdma_cm_id *id, void *context, void *addr, size_t length,
                                  struct ibv_mr *mr, int flags, uint64_t remote_addr,
                                  uint32_t rkey)
{
    struct ibv_sge piece = wirecm_piece(addr, length, mr);

    return rdma_post_writev(id, context, &piece, 1, flags, remote_addr, rkey);
}

/** Sends one buffer as a datagram, with the Q_Key RDMA_UDP_QKEY. */
static inline int rdma_post_ud_send(struct rdma_cm_id *id, void *context, void *addr,
                                    size_t length, struct ibv_mr *mr, int flags,
                                    struct ibv_ah *ah, uint32_t remote_qpn)
{
    struct ibv_sge piece = wirecm_piece(addr, length, mr);
    struct ibv_send_wr work, *refused;

    wirecm_describe(&work, IBV_WR_SEND, context, &piece, 1, flags);
    work.wr.ud.remote_qkey = RDMA_UDP_QKEY;
    work.wr.ud.remote_qpn = remote_qpn;
    work.wr.ud.ah = ah;
    return rdma_seterrno(ibv_post_send(id->qp, &work, &refused));
}

/** Waits for a completion on the send CQ that the library made for the id. Returns 1, or -1. */
static inline int rdma_get_send_comp(struct rdma_cm_id *id, struct ibv_wc *wc)
{
    return wirecm_await(id->send_cq, id->send_cq_channel, wc);
}

/** The same for the receive CQ. */
static inline int rdma_get_recv_comp(struct rdma_cm_id *id, struct ibv_wc *wc)
{
    return wirecm_await(id->recv_cq, id->recv_cq_channel, wc);
}

#endif /* RDMA_VERBS_H */
