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

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Waits for descriptors as poll(2) does.
 */
int rpoll(struct pollfd *fds, nfds_t nfds, int timeout);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif /* RSOCKET_H */
