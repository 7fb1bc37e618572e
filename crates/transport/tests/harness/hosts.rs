//! Two ranks in network namespaces of their own, joined by a veth pair.

use std::process::Command;

use super::*;

const ISOLATE: [&str; 3] = ["unshare", "--map-root-user", "--net"];

pub fn sh(script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{script}");
}

pub fn isolated(body: impl FnOnce()) {
    role(0, |_| body());
    let probe = "PATH=$PATH:/usr/sbin:/sbin; ip link add type veth && ip link add type bridge";
    if Command::new(ISOLATE[0])
        .args(&ISOLATE[1..])
        .args(["sh", "-c", probe])
        .status()
        .is_ok_and(|it| it.success())
    {
        spawn_with(0, &[&ISOLATE[..], &with_own_sysfs()].concat(), &[]).join();
    } else {
        cannot_run("it needs network namespaces, veth, bridges and iproute2");
    }
}

/// UCX lists devices from /sys, which shows the namespace that mounted it.
fn with_own_sysfs() -> [&'static str; 5] {
    ["--mount", "sh", "-c", "mount -t sysfs sysfs /sys && exec \"$@\"", "sh"]
}

/// Starts rank 1 on another "host", and gives this one its end of the wire.
pub fn other_host() -> Other {
    let mut other = spawn_with(1, &[&["unshare", "--net"][..], &with_own_sysfs()].concat(), &[]);
    other.channel.get();
    sh(&format!("ip link add wire0 type veth peer name wire1 netns {}", other.pid()));
    other.channel.signal();
    plug_in(0, &mut other.channel);
    other
}

pub fn as_other_host(body: impl FnOnce(&mut Channel)) {
    role(1, |channel| {
        channel.signal();
        channel.get();
        plug_in(1, channel);
        body(channel);
    });
}

fn plug_in(rank: u32, channel: &mut Channel) {
    sh(&format!(
        "ip link set lo up; ip address add 10.9.0.{}/24 dev wire{rank}; ip link set wire{rank} up",
        rank + 1
    ));
    channel.signal();
    channel.get();
    sh(&format!("until ip link show wire{rank} | grep -q 'state UP'; do sleep 0.02; done"));
}

/// Makes packets vanish, with no error that would tell either kernel.
pub fn cut_the_wire(other: &Other) {
    sh(&format!(
        "ip neighbour replace 10.9.0.2 lladdr 02:00:00:00:00:01 dev wire0
         nsenter --net=/proc/{}/ns/net ip neighbour replace 10.9.0.1 lladdr 02:00:00:00:00:01 dev wire1",
        other.pid()
    ));
}
