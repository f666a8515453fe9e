# shellcheck shell=bash
# What the RoCE scripts share, on top of tests/checks.sh.
# shellcheck source=tests/checks.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../checks.sh"
PATH=$work:$PATH:/usr/sbin:/sbin

# Put in front of a command, these run it on the built-in RoCE port, here or on test-pair's far host.
near=(env WIRECM_BACKEND=soft "LD_PRELOAD=$build/librdmacm.so.1")
far=(ip netns exec far "${near[@]}")

# compile NAME: builds one of the programs in this folder against the system's libraries.
compile() {
  "${CC:-cc}" -O2 -std=gnu11 -Wall -Wextra -Werror -o "$work/$1" "$root/tests/system/roce/$1.c" \
    -lrdmacm -libverbs
}

# pair 'SERVER' 'CLIENT': the server runs here and the client on the far host. Both must succeed.
# shellcheck disable=SC2086 # The words are meant to be split.
pair() {
  local server
  timeout "${LIMIT:-60}" "${near[@]}" $1 >&2 &
  server=$!
  "$root/tools/await-server" $server
  timeout "${LIMIT:-60}" "${far[@]}" $2 || { kill $server; wait $server; return 1; }
  wait $server
}

# From now on packets cross the link one by one, as they would a wire, and not in trains.
no_offload() {
  ip link set eth0 gso_max_segs 1
  ip -n far link set eth0 gso_max_segs 1
}

# filter RULE: each host applies this nftables rule, and no other, to the RoCE packets that reach it.
filter() {
  local rules="
    flush ruleset
    table inet loss {
      chain input {
        type filter hook input priority 0
        iifname eth0 udp dport 4791 $1
      }
    }"
  no_offload
  nft -f - <<<"$rules"
  ip netns exec far nft -f - <<<"$rules"
}

# Prints the rule's counter on this host.
counted() { nft list ruleset | grep -oP 'packets \K[0-9]+'; }

# lose PERCENT
lose() { filter "numgen random mod 100 < $1 counter drop"; }
