//! Sets how the library is linked.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // A context's thread and the exit handlers outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
