/* Made by tools/headers from cbindgen/rdma_cma.h.in and the Rust sources. Edit those. */
/*
 * The RDMA connection manager.
 *
 * Unless its comment says otherwise, a call returns 0, or -1 with errno set. A NULL id, or any
 * other missing argument, is EINVAL.
 */
#ifndef RDMA_CMA_H
#define RDMA_CMA_H

#include <netinet/in.h>
#include <sys/socket.h>

#include <infiniband/sa.h>
#include <infiniband/verbs.h>

/**
 * The bits of a service id that hold the port space.
 */
#define RDMA_IB_IP_PS_MASK 18446744073709486080ull

/**
 * The bits of a service id that hold the port.
 */
#define RDMA_IB_IP_PORT_MASK 65535ull

#define RDMA_IB_IP_PS_TCP 17170432ull

#define RDMA_IB_IP_PS_UDP 17891328ull

#define RDMA_IB_PS_IB 20905984ull

/**
 * The Q_Key of datagram QPs and multicast groups in `RDMA_PS_UDP`.
 */
#define RDMA_UDP_QKEY 19088743

/**
 * The address is one to listen on.
 */
#define RAI_PASSIVE 1

/**
 * The node is an address, not a name.
 */
#define RAI_NUMERICHOST 2

/**
 * No route is wanted.
 */
#define RAI_NOROUTE 4

/**
 * Read the node as an address of `ai_family`.
 */
#define RAI_FAMILY 8

/**
 * Ask the subnet administrator for the service.
 */
#define RAI_SA 16

/**
 * Ask the host's resolver, which is the default.
 */
#define RAI_DNS 32

/**
 * The port carries management datagrams.
 */
#define RDMA_CORE_CAP_IB_MAD 1

/**
 * It has a subnet management interface.
 */
#define RDMA_CORE_CAP_IB_SMI 2

/**
 * It connects by the InfiniBand CM.
 */
#define RDMA_CORE_CAP_IB_CM 4

/**
 * It connects by the iWARP CM.
 */
#define RDMA_CORE_CAP_IW_CM 8

/**
 * It gets paths from a subnet administrator.
 */
#define RDMA_CORE_CAP_IB_SA 16

/**
 * Its management datagrams are Omni-Path's.
 */
#define RDMA_CORE_CAP_OPA_MAD 32

/**
 * It takes `AF_IB` addresses.
 */
#define RDMA_CORE_CAP_AF_IB 4096

/**
 * Its address handles are Ethernet ones.
 */
#define RDMA_CORE_CAP_ETH_AH 8192

/**
 * Its address handles are Omni-Path's.
 */
#define RDMA_CORE_CAP_OPA_AH 16384

/**
 * Every packet needs a global route header.
 */
#define RDMA_CORE_CAP_IB_GRH_REQUIRED 32768

/**
 * It speaks InfiniBand.
 */
#define RDMA_CORE_CAP_PROT_IB 1048576

/**
 * It speaks RoCE v1.
 */
#define RDMA_CORE_CAP_PROT_ROCE 2097152

/**
 * It speaks iWARP.
 */
#define RDMA_CORE_CAP_PROT_IWARP 4194304

/**
 * It speaks RoCE v2.
 */
#define RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP 8388608

/**
 * It carries raw Ethernet packets.
 */
#define RDMA_CORE_CAP_PROT_RAW_PACKET 16777216

/**
 * It speaks usNIC.
 */
#define RDMA_CORE_CAP_PROT_USNIC 33554432

/**
 * What an event reports.
 */
enum rdma_cm_event_type {
    RDMA_CM_EVENT_ADDR_RESOLVED,
    RDMA_CM_EVENT_ADDR_ERROR,
    RDMA_CM_EVENT_ROUTE_RESOLVED,
    RDMA_CM_EVENT_ROUTE_ERROR,
    RDMA_CM_EVENT_CONNECT_REQUEST,
    RDMA_CM_EVENT_CONNECT_RESPONSE,
    RDMA_CM_EVENT_CONNECT_ERROR,
    RDMA_CM_EVENT_UNREACHABLE,
    RDMA_CM_EVENT_REJECTED,
    RDMA_CM_EVENT_ESTABLISHED,
    RDMA_CM_EVENT_DISCONNECTED,
    RDMA_CM_EVENT_DEVICE_REMOVAL,
    RDMA_CM_EVENT_MULTICAST_JOIN,
    RDMA_CM_EVENT_MULTICAST_ERROR,
    RDMA_CM_EVENT_ADDR_CHANGE,
    RDMA_CM_EVENT_TIMEWAIT_EXIT,
    RDMA_CM_EVENT_ADDRINFO_RESOLVED,
    RDMA_CM_EVENT_ADDRINFO_ERROR,
    RDMA_CM_EVENT_USER,
    RDMA_CM_EVENT_INTERNAL,
};

/**
 * The separate sets of port numbers. TCP is for connections, UDP and IPOIB for datagrams, and IB
 * for either.
 */
enum rdma_port_space {
    RDMA_PS_IPOIB = 2,
    RDMA_PS_TCP = 262,
    RDMA_PS_UDP = 273,
    RDMA_PS_IB = 319,
};

/**
 * In `struct rdma_conn_param`: as many as the device and the peer allow.
 */
enum rdma_max_responder_resources {
    RDMA_MAX_RESP_RES = 255,
};

/**
 * In `struct rdma_conn_param`: as deep as the device and the peer allow.
 */
enum rdma_max_initiator_depth {
    RDMA_MAX_INIT_DEPTH = 255,
};

/**
 * The levels of `rdma_set_option`.
 */
enum rdma_option_level {
    RDMA_OPTION_ID,
    RDMA_OPTION_IB,
};

/**
 * The options of level `RDMA_OPTION_ID`.
 */
enum rdma_id_option {
    /**
     * A `uint8_t`: the type of service.
     */
    RDMA_OPTION_ID_TOS,
    /**
     * An `int`: share the port with other ids that do not listen.
     */
    RDMA_OPTION_ID_REUSEADDR,
    /**
     * An `int`: an IPv6 wildcard takes no IPv4 connections.
     */
    RDMA_OPTION_ID_AFONLY,
    /**
     * A `uint8_t`: the QP waits 4.096 microseconds times two to this power for an acknowledgement.
     */
    RDMA_OPTION_ID_ACK_TIMEOUT,
};

/**
 * The options of level `RDMA_OPTION_IB`.
 */
enum rdma_ib_option {
    /**
     * An array of `struct ibv_path_data`, in place of `rdma_resolve_route`.
     */
    RDMA_OPTION_IB_PATH = 1,
};

/**
 * Which fields of `struct rdma_cm_join_mc_attr_ex` are set.
 */
enum rdma_cm_join_mc_attr_mask {
    RDMA_CM_JOIN_MC_ATTR_ADDRESS = 1,
    RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS = 2,
    RDMA_CM_JOIN_MC_ATTR_RESERVED = 4,
};

/**
 * The kinds of membership of a multicast group.
 */
enum rdma_cm_mc_join_flags {
    RDMA_MC_JOIN_FLAG_FULLMEMBER,
    RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
    RDMA_MC_JOIN_FLAG_RESERVED,
};

/**
 * Where events wait.
 */
struct rdma_event_channel {
    /**
     * Readable while an event waits. It may be polled, and given `O_NONBLOCK`.
     */
    int fd;
};

/**
 * Both ends, as the port sees them.
 */
struct rdma_ib_addr {
    union ibv_gid sgid;
    union ibv_gid dgid;
    __be16 pkey;
};

/**
 * The addresses of the link, by its kind.
 */
union rdma_link_addr {
    struct rdma_ib_addr ibaddr;
};

/**
 * The addresses of both ends.
 *
 */
struct rdma_addr {
    __extension__ union {
        struct sockaddr src_addr;
        struct sockaddr_in src_sin;
        struct sockaddr_in6 src_sin6;
        struct sockaddr_storage src_storage;
    };
    __extension__ union {
        struct sockaddr dst_addr;
        struct sockaddr_in dst_sin;
        struct sockaddr_in6 dst_sin6;
        struct sockaddr_storage dst_storage;
    };
    union rdma_link_addr addr;
};

/**
 * An id's addresses and paths. An iWARP route has no path.
 */
struct rdma_route {
    struct rdma_addr addr;
    struct ibv_sa_path_rec *path_rec;
    int num_paths;
};

/**
 * One end of a connection, or a listener: the counterpart of a socket.
 */
struct rdma_cm_id {
    /**
     * The device, once an address has chosen one.
     */
    struct ibv_context *verbs;
    struct rdma_event_channel *channel;
    /**
     * The program's own. The id of a request starts with its listener's.
     */
    void *context;
    struct ibv_qp *qp;
    struct rdma_route route;
    enum rdma_port_space ps;
    uint8_t port_num;
    /**
     * On a synchronous id, the event that ended the last call. The library acknowledges it.
     */
    struct rdma_cm_event *event;
    struct ibv_comp_channel *send_cq_channel;
    struct ibv_cq *send_cq;
    struct ibv_comp_channel *recv_cq_channel;
    struct ibv_cq *recv_cq;
    struct ibv_srq *srq;
    /**
     * The QP's protection domain; until there is a QP, the device's default one.
     */
    struct ibv_pd *pd;
    enum ibv_qp_type qp_type;
};

/**
 * What one end tells the other while connecting.
 */
struct rdma_conn_param {
    const void *private_data;
    uint8_t private_data_len;
    /**
     * How many READs and atomics the peer may have outstanding.
     */
    uint8_t responder_resources;
    /**
     * How many READs and atomics this end may have outstanding.
     */
    uint8_t initiator_depth;
    uint8_t flow_control;
    /**
     * Only the connecting end's counts.
     */
    uint8_t retry_count;
    uint8_t rnr_retry_count;
    /**
     * Whether the QP uses an SRQ. Read only when the id has no QP.
     */
    uint8_t srq;
    /**
     * Read only when the id has no QP.
     */
    uint32_t qp_num;
};

/**
 * How to send to a datagram QP or a multicast group.
 */
struct rdma_ud_param {
    /**
     * In a multicast event, the context that was given to the join.
     */
    const void *private_data;
    uint8_t private_data_len;
    struct ibv_ah_attr ah_attr;
    uint32_t qp_num;
    uint32_t qkey;
};

/**
 * What came with an event: `ud` on a datagram id, `arg` in the program's own, and else `conn`.
 */
union rdma_event_param {
    struct rdma_conn_param conn;
    struct rdma_ud_param ud;
    uint64_t arg;
};

/**
 * An event. It and its private data last until `rdma_ack_cm_event`.
 */
struct rdma_cm_event {
    /**
     * For a connect request, a new id that the program now owns.
     */
    struct rdma_cm_id *id;
    /**
     * Set only for a connect request.
     */
    struct rdma_cm_id *listen_id;
    enum rdma_cm_event_type event;
    /**
     * Zero, a negative error number, or a positive code of the transport's.
     */
    int status;
    union rdma_event_param param;
};

/**
 * A question to `rdma_getaddrinfo`, or one of its answers.
 */
struct rdma_addrinfo {
    int ai_flags;
    int ai_family;
    int ai_qp_type;
    int ai_port_space;
    socklen_t ai_src_len;
    socklen_t ai_dst_len;
    struct sockaddr *ai_src_addr;
    struct sockaddr *ai_dst_addr;
    char *ai_src_canonname;
    char *ai_dst_canonname;
    size_t ai_route_len;
    /**
     * A value for `RDMA_OPTION_IB_PATH`.
     */
    void *ai_route;
    size_t ai_connect_len;
    /**
     * Bytes that go in front of the private data of `rdma_connect`.
     */
    void *ai_connect;
    struct rdma_addrinfo *ai_next;
};

/**
 * How to join a multicast group.
 */
struct rdma_cm_join_mc_attr_ex {
    /**
     * Bits of `enum rdma_cm_join_mc_attr_mask`. Both fields must be set.
     */
    uint32_t comp_mask;
    /**
     * One of `enum rdma_cm_mc_join_flags`.
     */
    uint32_t join_flags;
    struct sockaddr *addr;
};

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Makes a channel, where the events of its ids wait.
 *
 * Returns NULL with ENODEV if there is no device, and with EINVAL if a WIRECM_* variable is wrong.
 */
struct rdma_event_channel *rdma_create_event_channel(void);

/**
 * Closes a channel. Ids that are left on it end too, and can then only be destroyed.
 */
void rdma_destroy_event_channel(struct rdma_event_channel *channel);

/**
 * Takes the next event, which must go back through `rdma_ack_cm_event`.
 *
 * Waits, unless the channel's descriptor has O_NONBLOCK (EAGAIN). A signal gives EINTR, unless its
 * handler has SA_RESTART. A channel inherited through fork gives EACCES.
 */
int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event);

/**
 * Frees an event. Destroying or migrating its id waits for this; for a request, its listener.
 */
int rdma_ack_cm_event(struct rdma_cm_event *event);

/**
 * The name of a kind of event, or "UNKNOWN EVENT".
 */
const char *rdma_event_str(enum rdma_cm_event_type event);

/**
 * Queues an event on the id's channel, with `arg` in `param.arg`.
 *
 * `event` must be RDMA_CM_EVENT_USER. A kernel that lacks the command gives EINVAL.
 */
int rdma_write_cm_event(struct rdma_cm_id *id,
                        enum rdma_cm_event_type event,
                        int status,
                        uint64_t arg);

/**
 * Moves an id and its waiting events to another channel, or makes it synchronous if that is NULL.
 *
 * Waits until the events that it has already had are acknowledged.
 */
int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel);

/**
 * Makes an id whose events go to `channel`.
 *
 * With no channel the id is synchronous: a call that would cause an event waits for it, leaves it
 * in the id's `event`, and turns its status into errno.
 */
int rdma_create_id(struct rdma_event_channel *channel,
                   struct rdma_cm_id **id,
                   void *context,
                   enum rdma_port_space ps);

/**
 * Ends an id, and withdraws its waiting events. Its QP is not destroyed.
 *
 * Waits until the events that it has already had are acknowledged.
 */
int rdma_destroy_id(struct rdma_cm_id *id);

/**
 * Makes a synchronous id from an answer of `rdma_getaddrinfo`.
 *
 * With RAI_PASSIVE it is bound, and `rdma_get_request` makes each QP from `pd` and `qp_init_attr`.
 * Otherwise its route is resolved and its own QP is made. With no `qp_init_attr` there is no QP.
 */
int rdma_create_ep(struct rdma_cm_id **id,
                   struct rdma_addrinfo *res,
                   struct ibv_pd *pd,
                   struct ibv_qp_init_attr *qp_init_attr);

/**
 * Destroys an id with its QP and SRQ.
 */
void rdma_destroy_ep(struct rdma_cm_id *id);

/**
 * Gives an id its local address. Port zero chooses a free port, and any address but a wildcard or
 * loopback one chooses the device.
 *
 * EADDRINUSE or EADDRNOTAVAIL if the port is taken; EADDRNOTAVAIL if the address is not local.
 */
int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr);

/**
 * Finds the device and port that reach `dst_addr`, binding first to `src_addr` unless it is NULL.
 *
 * RDMA_CM_EVENT_ADDR_RESOLVED or RDMA_CM_EVENT_ADDR_ERROR follows.
 */
int rdma_resolve_addr(struct rdma_cm_id *id,
                      struct sockaddr *src_addr,
                      struct sockaddr *dst_addr,
                      int timeout_ms);

/**
 * Finds the path to an address that has been resolved.
 *
 * RDMA_CM_EVENT_ROUTE_RESOLVED or RDMA_CM_EVENT_ROUTE_ERROR follows.
 */
int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms);

/**
 * Sets an option. ENOSYS for an unknown level or name; EINVAL for a value of the wrong size.
 */
int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen);

/**
 * The id's local port, in network byte order, or zero.
 */
__be16 rdma_get_src_port(struct rdma_cm_id *id);

/**
 * The peer's port, in network byte order, or zero.
 */
__be16 rdma_get_dst_port(struct rdma_cm_id *id);

/**
 * Lists the devices that can be opened, as the contexts that ids use, with NULL after the last.
 *
 * Their number goes to `num_devices`, unless that is NULL.
 */
struct ibv_context **rdma_get_devices(int *num_devices);

/**
 * Frees a list from `rdma_get_devices`. A context stays open for as long as its device exists.
 */
void rdma_free_devices(struct ibv_context **list);

/**
 * Stores what a port can do in `caps`, as RDMA_CORE_CAP_* bits. Ports count from 1.
 *
 * Only in wirecm.
 */
int rdma_query_port_caps(struct ibv_context *context, uint8_t port, uint32_t *caps);

/**
 * Starts to listen. Each request is an RDMA_CM_EVENT_CONNECT_REQUEST with a new id.
 *
 * Up to `backlog` requests may wait to be taken; zero means the largest number allowed.
 */
int rdma_listen(struct rdma_cm_id *id, int backlog);

/**
 * Waits for a request on a synchronous listener. The new id is synchronous, and holds the event.
 */
int rdma_get_request(struct rdma_cm_id *listen, struct rdma_cm_id **id);

/**
 * Asks for a connection along a resolved route; on a datagram id, for the peer's QP number.
 *
 * RDMA_CM_EVENT_ESTABLISHED, _REJECTED, _UNREACHABLE or _CONNECT_ERROR follows; without a QP on the
 * id, _CONNECT_RESPONSE in place of the first. `conn_param` may be NULL if the id has a QP.
 * InfiniBand and RoCE carry 56 bytes of private data, or 180 for a datagram id.
 */
int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param);

/**
 * Accepts the request that made this id, and takes its QP to RTS.
 *
 * With a NULL `conn_param`, which needs a QP, the request's depths are granted as far as the device
 * allows. InfiniBand and RoCE carry 196 bytes of private data, or 136 for a datagram id.
 */
int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param);

/**
 * Confirms an RDMA_CM_EVENT_CONNECT_RESPONSE, once a QP that is not on the id is ready.
 */
int rdma_establish(struct rdma_cm_id *id);

/**
 * Refuses a request. InfiniBand and RoCE carry 148 bytes of private data, and give reason 28.
 */
int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len);

/**
 * Refuses a request with a reason, which the peer finds as its event's status. Zero means 28.
 *
 * The kernel takes only 0, 28 and 35, and gives EINVAL otherwise. iWARP carries no reason.
 * Only in wirecm.
 */
int rdma_reject_reason(struct rdma_cm_id *id,
                       const void *private_data,
                       uint8_t private_data_len,
                       uint8_t reason);

/**
 * The status of an RDMA_CM_EVENT_REJECTED in words, for the id's kind of port. Never NULL.
 *
 * Only in wirecm.
 */
const char *rdma_reject_msg(struct rdma_cm_id *id, int status);

/**
 * The private data of a reject, and its length, if the peer's program gave it.
 *
 * For any other event or reason, returns NULL with a length of zero. Only in wirecm.
 */
const void *rdma_consumer_reject_data(struct rdma_cm_id *id,
                                      const struct rdma_cm_event *event,
                                      uint8_t *len);

/**
 * Passes on an asynchronous event of the QP.
 *
 * IBV_EVENT_COMM_EST establishes a connection whose data has overtaken its last CM message; EISCONN
 * means that it is established already.
 */
int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event);

/**
 * Ends a connection and flushes its QP. Both ends get RDMA_CM_EVENT_DISCONNECTED, and call this.
 */
int rdma_disconnect(struct rdma_cm_id *id);

/**
 * Sets the ECE that the id will offer. EINVAL if the id has a QP, or the vendor is zero.
 */
int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece);

/**
 * Reads the ECE of the peer's request or reply. Vendor zero means that it sent none.
 *
 * EINVAL if the id has a QP, except after `rdma_connect_ece` or `rdma_accept_ece`.
 */
int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece);

/**
 * Refuses a request because of its ECE: `rdma_reject` with reason 35.
 */
int rdma_reject_ece(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len);

/**
 * `rdma_connect`, offering `ece` in place of the QP's. NULL means the plain call.
 *
 * EINVAL for a vendor wider than 24 bits, or a `comp_mask` other than zero. Only in wirecm.
 */
int rdma_connect_ece(struct rdma_cm_id *id,
                     struct rdma_conn_param *conn_param,
                     const struct ibv_ece *ece);

/**
 * `rdma_accept`, answering with `ece` in place of the QP's. NULL means the plain call.
 *
 * EINVAL for a vendor other than the request's, which is then still open. Only in wirecm.
 */
int rdma_accept_ece(struct rdma_cm_id *id,
                    struct rdma_conn_param *conn_param,
                    const struct ibv_ece *ece);

/**
 * Makes a QP on the id's device, which the library takes through its states.
 *
 * A NULL `pd` means the id's. A missing CQ is made, with a completion channel, and kept on the id.
 * The sizes that were granted are written back. EINVAL if the id has no device, or has a QP.
 */
int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr);

/**
 * `rdma_create_qp` with extended attributes.
 */
int rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *qp_init_attr);

/**
 * Destroys the id's QP, and the CQs and completion channels that are kept on the id.
 */
void rdma_destroy_qp(struct rdma_cm_id *id);

/**
 * Gives the arguments of `ibv_modify_qp` that take a QP of your own to `qp_attr->qp_state`.
 */
int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *qp_attr, int *qp_attr_mask);

/**
 * Joins a group through the id's port. Taking the event attaches the id's QP.
 *
 * RDMA_CM_EVENT_MULTICAST_JOIN or _MULTICAST_ERROR follows, with `context` as its private data.
 */
int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *addr, void *context);

/**
 * `rdma_join_multicast` with a kind of membership. A send-only member is not attached.
 */
int rdma_join_multicast_ex(struct rdma_cm_id *id,
                           struct rdma_cm_join_mc_attr_ex *mc_join_attr,
                           void *context);

/**
 * Leaves a group, and detaches the id's QP. EADDRNOTAVAIL if the id is not a member.
 *
 * Waits until the events that the membership has already had are acknowledged.
 */
int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *addr);

/**
 * Turns a node and a service into the addresses for `rdma_create_ep`.
 *
 * Returns 0, one of getaddrinfo(3)'s EAI_* codes, or -1 with errno set.
 */
int rdma_getaddrinfo(const char *node,
                     const char *service,
                     const struct rdma_addrinfo *hints,
                     struct rdma_addrinfo **res);

/**
 * Frees a list from `rdma_getaddrinfo` or `rdma_query_addrinfo`.
 */
void rdma_freeaddrinfo(struct rdma_addrinfo *res);

/**
 * `rdma_getaddrinfo` with the result as an event: RDMA_CM_EVENT_ADDRINFO_RESOLVED or _ERROR.
 *
 * With RAI_SA the id must be bound to an InfiniBand port. EBUSY until the last answer has been
 * taken. A kernel that lacks the commands gives EINVAL.
 */
int rdma_resolve_addrinfo(struct rdma_cm_id *id,
                          const char *node,
                          const char *service,
                          const struct rdma_addrinfo *hints);

/**
 * Takes the answer of `rdma_resolve_addrinfo`. ENOENT if there is none.
 */
int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **info);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

/** The id's own address. It is all zeros until the id is bound. */
static inline struct sockaddr *rdma_get_local_addr(struct rdma_cm_id *id)
{
    return &id->route.addr.src_addr;
}

/** The peer's address. It is all zeros until there is a peer. */
static inline struct sockaddr *rdma_get_peer_addr(struct rdma_cm_id *id)
{
    return &id->route.addr.dst_addr;
}

/*
 * rdma_reject with a fourth argument is rdma_reject_reason. This is optional because a macro
 * miscounts an argument with a bare comma in it, such as a compound literal.
 */
#ifdef WIRECM_REJECT_REASON
#define WIRECM_FIFTH(first, second, third, fourth, fifth, ...) fifth
#define rdma_reject(...) \
    WIRECM_FIFTH(__VA_ARGS__, rdma_reject_reason, rdma_reject, rdma_reject, rdma_reject, 0) \
    (__VA_ARGS__)
#endif

#endif /* RDMA_CMA_H */
