//! Gives the library UCC's soname, so that preloading it keeps the real one from being loaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucc.so.1");
    // Calls between our own exports must not reach another libucc in the same process.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
    // A context's thread may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
