/* Made by tools/headers from cbindgen/rsocket.h.in and the Rust sources. Edit those. */
/* Sockets over RDMA. */
#ifndef RSOCKET_H
#define RSOCKET_H

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/socket.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

/**
 * The level of the socket options that only rsockets have.
 */
#define SOL_RDMA 65536

/**
 * The options of level `SOL_RDMA`. They are set before `rconnect` or `rlisten`.
 */
enum rdma_socket_option {
    /**
     * The work requests in the send queue, as an `int`.
     */
    RDMA_SQSIZE,
    /**
     * The work requests in the receive queue, as an `int`.
     */
    RDMA_RQSIZE,
    /**
     * The most bytes that are sent inline, as an `int`.
     */
    RDMA_INLINE,
    /**
     * How many of the peer's buffers `riowrite` can know at once, as an `int`.
     */
    RDMA_IOMAPSIZE,
    /**
     * The paths of the connection, as an array of `struct ibv_path_data`.
     */
    RDMA_ROUTE,
};

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Makes a stream or datagram socket. Only the calls of this header take its descriptor.
 */
int rsocket(int domain, int kind, int protocol);

/**
 * As bind(2).
 */
int rbind(int socket, const struct sockaddr *addr, socklen_t addrlen);

/**
 * As listen(2).
 */
int rlisten(int socket, int backlog);

/**
 * As accept(2).
 */
int raccept(int socket, struct sockaddr *addr, socklen_t *addrlen);

/**
 * As connect(2). A second call gives `EINPROGRESS` while it is under way, and 0 once connected.
 */
int rconnect(int socket, const struct sockaddr *addr, socklen_t addrlen);

/**
 * As shutdown(2), but it returns only once the peer's device has all that was sent.
 */
int rshutdown(int socket, int how);

/**
 * Shuts a socket down and frees it, or frees a set of `repoll_create`.
 */
int rclose(int socket);

/**
 * As getpeername(2).
 */
int rgetpeername(int socket, struct sockaddr *addr, socklen_t *addrlen);

/**
 * As getsockname(2).
 */
int rgetsockname(int socket, struct sockaddr *addr, socklen_t *addrlen);

/**
 * As setsockopt(2). An option that rsockets lack is `ENOTSUP`.
 */
int rsetsockopt(int socket, int level, int optname, const void *optval, socklen_t optlen);

/**
 * As getsockopt(2). An option that rsockets lack is `ENOTSUP`.
 */
int rgetsockopt(int socket, int level, int optname, void *optval, socklen_t *optlen);

/**
 * As recv(2), with `MSG_DONTWAIT`, `MSG_PEEK`, `MSG_WAITALL` and, for datagrams, `MSG_TRUNC`.
 */
ssize_t rrecv(int socket, void *buf, size_t len, int flags);

/**
 * As recvfrom(2).
 */
ssize_t rrecvfrom(int socket,
                  void *buf,
                  size_t len,
                  int flags,
                  struct sockaddr *src_addr,
                  socklen_t *addrlen);

/**
 * As recvmsg(2). There are no control messages.
 */
ssize_t rrecvmsg(int socket, struct msghdr *msg, int flags);

/**
 * As read(2).
 */
ssize_t rread(int socket, void *buf, size_t count);

/**
 * As readv(2).
 */
ssize_t rreadv(int socket, const struct iovec *iov, int iovcnt);

/**
 * As send(2), with `MSG_DONTWAIT`. It never raises `SIGPIPE`.
 */
ssize_t rsend(int socket, const void *buf, size_t len, int flags);

/**
 * As sendto(2).
 */
ssize_t rsendto(int socket,
                const void *buf,
                size_t len,
                int flags,
                const struct sockaddr *dest_addr,
                socklen_t addrlen);

/**
 * As sendmsg(2). There are no control messages, and a stream ignores the address.
 */
ssize_t rsendmsg(int socket, const struct msghdr *msg, int flags);

/**
 * As write(2).
 */
ssize_t rwrite(int socket, const void *buf, size_t count);

/**
 * As writev(2).
 */
ssize_t rwritev(int socket, const struct iovec *iov, int iovcnt);

/**
 * Registers a buffer with a connected stream. With `PROT_WRITE` the peer can `riowrite` to it at
 * `offset`, or at its address if that is -1, once it has received data that is sent after this.
 *
 * Returns the offset, or -1: with `ENOMEM` if the peer's `RDMA_IOMAPSIZE` is used up.
 */
off_t riomap(int socket, void *buf, size_t len, int prot, int _flags, off_t offset);

/**
 * Undoes the `riomap` of that same buffer and length.
 */
int riounmap(int socket, void *buf, size_t len);

/**
 * Writes into the buffers that the peer has mapped, in order with the stream's data. Returns how
 * many bytes were written, which is fewer where the mapped offsets end; or `(size_t)-1`.
 */
size_t riowrite(int socket, const void *buf, size_t count, off_t offset, int flags);

/**
 * As poll(2).
 */
int rpoll(struct pollfd *fds, nfds_t nfds, int timeout);

/**
 * As select(2). The sets may be longer than `FD_SETSIZE`, and `timeout` is left as it is.
 */
int rselect(int nfds,
            fd_set *readfds,
            fd_set *writefds,
            fd_set *exceptfds,
            struct timeval *timeout);

/**
 * As epoll_create1(2), except that the set is always closed by `exec`. `rclose` frees it.
 */
int repoll_create(int flags);

/**
 * As epoll_ctl(2), with `EPOLLET` and `EPOLLONESHOT`.
 */
int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event);

/**
 * As epoll_wait(2).
 */
int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

/**
 * As fcntl(2), for `F_GETFL`, `F_SETFL`, `F_GETFD` and `F_SETFD`.
 */
#ifdef __cplusplus
extern "C"
#endif
int rfcntl(int socket, int cmd, ...);

#endif /* RSOCKET_H */
