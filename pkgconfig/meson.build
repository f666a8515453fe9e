# Each file is made twice: to be installed, and for use straight from the build directory.
uninstalled_pkgconfig_path = meson.current_build_dir()

foreach name, directory : {'wirecm': get_option('libdir'), 'librdmacm': private_libdir}
  configure_file(
    input: name + '.pc.in',
    output: name + '.pc',
    configuration: {
      'version': meson.project_version(),
      'prefix': get_option('prefix'),
      'libdir': '${prefix}' / private_libdir,
      'includedir': '${prefix}' / private_includedir,
    },
    install_dir: directory / 'pkgconfig',
  )
  configure_file(
    input: name + '.pc.in',
    output: name + '-uninstalled.pc',
    configuration: {
      'version': meson.project_version(),
      'prefix': meson.project_build_root(),
      'libdir': '${prefix}',
      'includedir': meson.project_source_root() / 'include',
    },
  )
endforeach
