/* The three ends that scenarios use. */
#include "end.h"

struct end client = {.name = "client"}, listener = {.name = "listener"}, server = {.name = "server"};

bool is_iwarp(const struct ibv_context *verbs)
{
	return verbs && verbs->device->transport_type == IBV_TRANSPORT_IWARP;
}
