//! Records where pkg-config sees UCX, as a place to look at run time. Not finding it is no error.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=PKG_CONFIG_PATH");
    if let Ok(folder) = pkg_config::get_variable("ucx", "libdir") {
        println!("cargo::rustc-env=ALLHANDS_UCX_BUILD_FOLDER={folder}");
    }
    #[cfg(feature = "regenerate")]
    regenerate();
}

#[cfg(feature = "regenerate")]
fn regenerate() {
    const FUNCTIONS: &[&str] = &[
        "ucp_am_(send_nbx|recv_data_nbx|data_release)",
        "ucp_config_(read|modify|release)",
        "ucp_(init_version|cleanup|context_print_info|get_version)",
        "ucp_dt_create_generic",
        "ucp_ep_(create|close_nbx|flush_nbx|print_info|rkey_unpack)",
        "ucp_(mem_map|mem_unmap|rkey_pack|rkey_buffer_release|rkey_destroy|put_nbx|get_nbx)",
        "ucp_request_(check_status|free)",
        "ucp_stream_recv_nbx",
        "ucp_worker_(create|destroy|progress|arm|get_efd|get_address|release_address|set_am_recv_handler)",
        "ucs_async_context_(create|destroy)",
        "ucs_(debug_disable_signal|log_push_handler|status_string|str_to_memunits)",
        "uct_(query_components|release_component_list|component_query|config_release)",
        "uct_iface_(open|query|close)",
        "uct_md_(config_read|open|query|close|query_tl_resources|iface_config_read)",
        "uct_(release_tl_resource_list|worker_create|worker_destroy)",
    ];
    const TYPES: &[&str] = &[
        "ucp_(feature|params_field|worker_params_field|ep_params_field|ep_close_flags_t|op_attr_t)",
        "ucp_(am_handler_param_field|am_cb_flags|am_recv_attr_t|send_am_flags|mem_map_params_field)",
        "uct_(component_attr_field|iface_params_field|iface_open_mode)",
    ];

    println!("cargo::rerun-if-changed=wrapper.h");
    let headers = pkg_config::get_variable("ucx", "includedir").expect("pkg-config finds UCX's headers");
    bindgen::builder()
        .header("wrapper.h")
        .clang_arg(format!("-I{headers}"))
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_type(TYPES.join("|"))
        .allowlist_var("UCP_API_M(AJ|IN)OR|UCT_(MD|IFACE)_FLAG_.*")
        .clang_macro_fallback()
        .clang_macro_fallback_build_dir(std::env::var("OUT_DIR").expect("cargo sets OUT_DIR"))
        // These differ between architectures, or are only passed by pointer.
        .blocklist_type("FILE|_IO_.*|__off(64)?_t|sockaddr|sa_family_t")
        .raw_line("use libc::{FILE, sa_family_t, sockaddr};")
        .opaque_type("uct_iface|uct_ep")
        .dynamic_library_name("Functions")
        .dynamic_link_require_all(true)
        .wrap_unsafe_ops(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .layout_tests(false)
        .generate()
        .expect("bindgen reads UCX's headers")
        .write_to_file("src/bindings.rs")
        .expect("src/bindings.rs is writable");
}
