/* Prints the answers of the verbs that need no device. With an argument, of NULL objects too. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include <infiniband/verbs.h>
#include <infiniband/sa.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>

/* libibverbs exports these for librdmacm, and declares them in no installed header. */
void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *, struct ib_uverbs_qp_attr *);
void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *, struct ib_user_path_rec *);
void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *, struct ibv_sa_path_rec *);
int ibv_read_sysfs_file(const char *, const char *, char *, size_t);
const char *ibv_get_sysfs_path(void);

static void number_bytes(void *object, size_t size)
{
	for (size_t i = 0; i < size; i++)
		((unsigned char *)object)[i] = i + 1;
}

static void conversions(void)
{
	struct ib_uverbs_qp_attr kernel_qp;
	struct ib_user_path_rec kernel_path, back = {0};
	struct ibv_qp_attr qp = {.qp_state = IBV_QPS_RTR, .rate_limit = 7};
	struct ibv_sa_path_rec path;

	number_bytes(&kernel_qp, sizeof(kernel_qp));
	ibv_copy_qp_attr_from_kern(&qp, &kernel_qp);
	printf("%x %x %x %x %x %x %x\n", qp.qp_state, qp.dest_qp_num, qp.cap.max_inline_data,
	       qp.ah_attr.grh.flow_label, qp.alt_ah_attr.port_num, qp.alt_timeout, qp.rate_limit);
	number_bytes(&kernel_path, sizeof(kernel_path));
	ibv_copy_path_rec_from_kern(&path, &kernel_path);
	ibv_copy_path_rec_to_kern(&back, &path);
	for (size_t i = 0; i < sizeof(back); i++)
		printf("%02x", ((unsigned char *)&back)[i]);
	putchar('\n');
}

#define REFUSED(call, failure) \
	(errno = 0, (call) == (failure) && errno == EINVAL ? 0 : printf("%s\n", #call))

static int null_objects(void)
{
	return REFUSED(ibv_open_device(NULL), NULL) + REFUSED(ibv_get_device_name(NULL), NULL) +
	       REFUSED(ibv_close_device(NULL), -1) + REFUSED(ibv_alloc_pd(NULL), NULL) +
	       REFUSED(ibv_dereg_mr(NULL), EINVAL) + REFUSED(ibv_destroy_qp(NULL), EINVAL) +
	       REFUSED(ibv_get_cq_event(NULL, NULL, NULL), -1) +
	       REFUSED(ibv_query_gid_table(NULL, NULL, 0, 0), -EINVAL);
}

int main(int argc, char **argv)
{
	char text[64];

	(void)argv;
	if (argc > 1)
		return null_objects() != 0;
	for (int i = -1; i <= IBV_NODE_UNSPECIFIED + 1; i++)
		printf("%s, %s\n", ibv_node_type_str(i), ibv_port_state_str(i));
	for (int i = -1; i <= IBV_EVENT_WQ_FATAL; i++)
		puts(ibv_event_type_str(i));
	for (int i = -1; i <= IBV_WC_TM_RNDV_INCOMPLETE + 1; i++)
		puts(ibv_wc_status_str(i));
	for (int rate = -1; rate <= IBV_RATE_600_GBPS; rate++) {
		int mbps = ibv_rate_to_mbps(rate), multiple = ibv_rate_to_mult(rate);

		printf("%d %d %d %d\n", mbps, mbps_to_ibv_rate(mbps), multiple, mult_to_ibv_rate(multiple));
	}
	conversions();
	printf("%d ", ibv_read_sysfs_file("/proc/sys/kernel", "ostype", text, sizeof(text)));
	printf("%s %s\n", text, ibv_get_sysfs_path());
	printf("%d\n", ibv_read_sysfs_file("/proc/sys/kernel", "ostype", text, 3));
	printf("%d\n", ibv_fork_init());
	return 0;
}
