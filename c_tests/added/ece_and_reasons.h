/* The one exercise of wirecm's added calls, which runs on every kind of port. */
#pragma once
#include "connect.h"

/* Connects to the listener with ECE, and then has it reject two requests, with reasons. */
void use_the_added_calls(struct sockaddr *listening);
