/* The values of RDMACM_1.4, which the system's headers may be too old to have. */
#include <stddef.h>

#include <rdma/rdma_cma.h>

#define HOLDS(condition) _Static_assert(condition, #condition)

HOLDS(RDMA_CM_EVENT_ADDRINFO_RESOLVED == 16);
HOLDS(RDMA_CM_EVENT_ADDRINFO_ERROR == 17);
HOLDS(RDMA_CM_EVENT_USER == 18);
HOLDS(RDMA_CM_EVENT_INTERNAL == 19);
HOLDS(RAI_SA == 0x10);
HOLDS(RAI_DNS == 0x20);
HOLDS(offsetof(struct rdma_cm_event, param.arg) == offsetof(struct rdma_cm_event, param));
HOLDS(sizeof(((struct rdma_cm_event *)0)->param.arg) == 8);
