//! `allhands info`.

use std::process::ExitCode;

use allhands::discovery::{Device, DeviceKind, Discovery, Origin, Ucx, discover};
use allhands_frontend::print;
use serde_json::{Value, json};

use crate::{Outcome, show};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Outcome {
    let found = discover();
    show::print(&to_json(&found), args.json, |_| to_text(&found))?;
    let unusable = match found.chosen_network.name {
        // Having no UCX is no mistake, but having one that cannot start is.
        "ucx" => [found.network.as_ref().err().filter(|_| found.ucx.is_ok()), None],
        _ => [
            found.tcp.as_ref().err(),
            found.network.as_ref().err().filter(|_| found.ucx.is_ok() && found.tcp.is_err()),
        ],
    };
    let errors: Vec<_> = found.mistakes.iter().chain(unusable.into_iter().flatten()).collect();
    for warning in &found.warnings {
        print(&format!("warning: {warning}"));
    }
    for error in &errors {
        print(&error.to_string());
    }
    Ok(if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn to_text(found: &Discovery) -> String {
    let finding = |name, outcome: &allhands::Result<()>| match outcome {
        Ok(()) => format!("  {name:15}works"),
        Err(cause) => format!("  {name:15}no: {cause}"),
    };
    let verdicts = [
        finding("shared memory", &found.shared_memory),
        finding("single copy", &found.single_copy),
        finding("network (UCX)", &found.network),
        match listeners(found) {
            Ok(all) => format!("  {:15}works, at {}", "network (TCP)", all.join(", ")),
            Err(cause) => finding("network (TCP)", &Err(cause)),
        },
        format!("  {:15}{}", "between hosts", found.chosen_network),
    ];
    let settings = found.settings.iter().map(|setting| {
        [setting.name.clone(), setting.value.clone(), origin(setting.origin).into(), setting.about.into()]
    });
    let mut parts = vec![format!("allhands {VERSION}"), verdicts.join("\n")];
    parts.extend(found.ucx.iter().flat_map(describe));
    parts.extend(["Settings".into(), show::table(["name", "value", "origin", "meaning"], settings)]);
    if !found.rules.is_empty() {
        parts.push(format!("Tuning rules, in falling priority\n\n  {}", found.rules.join("\n  ")));
    }
    parts.join("\n\n")
}

fn listeners(found: &Discovery) -> allhands::Result<Vec<String>> {
    Ok(found.tcp.clone()?.iter().map(|(device, ip)| format!("{ip} ({device})")).collect())
}

fn describe(ucx: &Ucx) -> [String; 4] {
    let domains =
        ucx.domains.iter().map(|it| [it.name.clone(), it.component.clone(), it.capabilities.join(" ")]);
    let devices = ucx.domains.iter().flat_map(|domain| {
        domain.devices.iter().map(|device| {
            [
                format!("{} {}", if device.best { '*' } else { ' ' }, device.transport),
                device.name.clone(),
                domain.name.clone(),
                kind(device).into(),
                device.latency.as_nanos().to_string(),
                format!("{:.0}", device.bandwidth / 1e6),
                device
                    .error
                    .as_ref()
                    .map_or(device.capabilities.join(" "), |cause| format!("unusable: {cause}")),
            ]
        })
    });
    let headings = ["  transport", "device", "domain", "kind", ">latency (ns)", ">MB/s", "capabilities"];
    [
        format!("UCX {} at {}", ucx.version, ucx.path.display()),
        show::table(["memory domain", "component", "capabilities"], domains),
        show::table(headings, devices),
        "  * has the lowest latency of those that can reach a peer on another host (loopback: only if there is \
         no other).\n  The figures are UCX's estimates; `allhands bench` measures."
            .into(),
    ]
}

fn to_json(found: &Discovery) -> Value {
    let finding = |outcome: &allhands::Result<()>| json!({ "works": outcome.is_ok(), "cause": outcome.as_ref().err().map(ToString::to_string) });
    let settings = found.settings.iter().map(|setting| {
        let about =
            json!({ "value": setting.value, "origin": origin(setting.origin), "meaning": setting.about });
        (setting.name.clone(), about)
    });
    json!({
        "version": VERSION,
        "shared_memory": finding(&found.shared_memory),
        "single_copy": finding(&found.single_copy),
        "network": finding(&found.network),
        "tcp": finding(&found.tcp.clone().map(drop)),
        "listeners": listeners(found).unwrap_or_default(),
        "chosen_network": { "name": found.chosen_network.name, "reason": found.chosen_network.reason },
        "ucx": found.ucx.as_ref().ok().map(ucx_to_json),
        "settings": Value::Object(settings.collect()),
        "rules": found.rules,
        "mistakes": Value::from_iter(found.mistakes.iter().map(ToString::to_string)),
        "warnings": found.warnings,
    })
}

fn ucx_to_json(ucx: &Ucx) -> Value {
    let device = |device: &Device| {
        json!({
            "transport": device.transport,
            "name": device.name,
            "kind": kind(device),
            "latency_ns": device.latency.as_nanos() as u64,
            "overhead_ns": device.overhead.as_nanos() as u64,
            "bandwidth_gb_s": device.bandwidth / 1e9,
            "capabilities": device.capabilities,
            "error": device.error.as_ref().map(ToString::to_string),
            "best": device.best,
        })
    };
    let domains = ucx.domains.iter().map(|domain| {
        json!({
            "name": domain.name,
            "component": domain.component,
            "capabilities": domain.capabilities,
            "devices": Value::from_iter(domain.devices.iter().map(device)),
        })
    });
    json!({ "version": ucx.version, "path": ucx.path.to_string_lossy(), "domains": Value::from_iter(domains) })
}

fn kind(device: &Device) -> &'static str {
    match device.kind {
        DeviceKind::Network => "network",
        DeviceKind::SharedMemory => "host",
        DeviceKind::Accelerator => "accelerator",
        DeviceKind::Process => "process",
        _ => "other",
    }
}

fn origin(origin: Origin) -> &'static str {
    match origin {
        Origin::Default => "default",
        Origin::File => "file",
        Origin::Environment => "environment",
        _ => "code",
    }
}
