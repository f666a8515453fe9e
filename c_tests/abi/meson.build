# What a compiler, a linker and a loader see of the library.
foreach name : ['example', 'exports', 'headers', 'layouts', 'linking', 'guest']
  test(
    name,
    find_program(name),
    suite: 'abi',
    env: {'BUILD': meson.project_build_root(), 'CARGO_OUTPUT': cargo_output},
    depends: [wirecm_library, verbs_link],
    timeout: 300,
  )
endforeach
