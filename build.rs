//! The library has a thread and fork handlers, so `dlclose` must leave it loaded.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
