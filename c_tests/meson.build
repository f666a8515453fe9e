# The C suites, on each kind of built-in port, in the two ways that a program switches to wirecm:
# preloaded over the system's library, and linked through wirecm's pkg-config files.
support = files(
  'support/connect.c', 'support/end.c', 'support/network.c', 'support/process.c',
  'support/queues.c', 'support/scenario.c', 'support/sockets.c', 'support/work.c',
)
headers = files(
  'support/connect.h', 'support/end.h', 'support/network.h', 'support/process.h',
  'support/queues.h', 'support/scenario.h', 'support/sockets.h', 'support/work.h',
  'added/ece_and_reasons.h', 'cm/mpa.h', 'verbs/two_processes.h',
)
suites = {
  'probe': files('probe/probe.c'),
  'cm': files(
    'cm/binding.c', 'cm/datagram.c', 'cm/devices.c', 'cm/events.c', 'cm/handshake.c',
    'cm/infiniband.c', 'cm/iwarp_handshake.c', 'cm/iwarp_stream.c', 'cm/mpa.c', 'cm/processes.c',
    'cm/resolving.c', 'cm/synchronous.c', 'cm/teardown.c',
  ),
  'verbs': files(
    'verbs/completions.c', 'verbs/device.c', 'verbs/faults.c', 'verbs/large.c',
    'verbs/memory.c', 'verbs/qp_states.c', 'verbs/random_work.c', 'verbs/transfers.c',
    'verbs/two_processes.c', 'verbs/unreliable.c',
  ),
  'rsocket': files('rsocket/connections.c', 'rsocket/transfers.c'),
  'added': files(
    'added/arguments.c', 'added/ece_and_reasons.c', 'added/mistakes.c', 'added/mixed.c',
    'added/newer_calls.c', 'added/own_objects.c', 'added/repoll.c', 'added/rsocket_datagrams.c',
    'added/rsocket_streams.c', 'added/rsocket_threads.c',
  ),
}

run_suite = find_program('run')
compile_suite = cc.cmd_array() + [
  '-std=gnu11', '-g', '-Wall', '-Wextra', '-Werror', '-D_GNU_SOURCE', '-pthread',
  '-I' + meson.current_source_dir() / 'support', '-o', '@OUTPUT@', '@INPUT@',
]

foreach suite, sources : suites
  # `added` needs wirecm's own headers and calls; the others stand for unchanged programs.
  package = suite == 'added' ? 'wirecm' : 'librdmacm'
  ways = {'linked': {'path': uninstalled_pkgconfig_path, 'options': []}}
  if suite != 'added'
    ways += {'preloaded': {'path': '', 'options': ['--preload', wirecm_library]}}
  endif

  foreach way, how : ways
    # pkg-config runs at build time, as in a user's Makefile, since the library does not exist before.
    program = custom_target(
      input: support + sources,
      output: suite + '.' + way,
      depend_files: headers,
      command: ['sh', '-c', 'exec "$@" $(pkg-config --cflags --libs "$0" libibverbs)', package] + compile_suite,
      env: {'PKG_CONFIG_PATH': how['path']},
      depends: [wirecm_library, verbs_link],
      build_by_default: true,
    )
    foreach kind : ['roce', 'iwarp', 'ib']
      test(
        '@0@ @1@ on @2@'.format(suite, way, kind),
        run_suite,
        args: how['options'] + [program, kind],
        suite: 'scenarios',
        timeout: 300,
      )
    endforeach
    if suite == 'cm' and way == 'linked'
      # It starts first, and sleeps while the others run.
      test(
        'cm\'s slow scenarios on roce',
        run_suite,
        args: ['--only-slow', program, 'roce'],
        suite: 'scenarios',
        priority: 1,
        timeout: 300,
      )
    endif
  endforeach
endforeach
