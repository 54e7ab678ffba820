//! The manual's lines for the Debian package and its service. They run as root, in namespaces whose
//! changes to the system are kept in memory.

mod common;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use common::{Ran, STRESSD, Sandbox, fake_worker, manual_line, repository, tool};

/// It also hides a running systemd.
const SCRATCH_SYSTEM: &str = r#"mkdir layers
mount -t tmpfs none layers
for top in etc opt usr var; do
    mkdir layers/$top layers/$top.work
    mount -t overlay none -o lowerdir=/$top,upperdir=layers/$top,workdir=layers/$top.work /$top
done
mount -t tmpfs none /run
PATH=/usr/sbin:/usr/bin:/sbin:/bin"#;

/// A GPU that hangs, and the tools, where the service can read them. A real NVML would not know that GPU.
const FAKE_MACHINE: &str = r#"mkdir /opt/toolkit
mount --bind toolkit /opt/toolkit
cp fake_worker /opt
mkdir -p /opt/no-nvml /etc/systemd/system/stressd.service.d
touch /opt/no-nvml/libnvidia-ml.so.1
printf '[Service]\nEnvironment=LD_LIBRARY_PATH=/opt/no-nvml\n' > /etc/systemd/system/stressd.service.d/nvml.conf
install -d -o stressd /var/lib/stressd /var/lib/stressd/worker
printf hang > /var/lib/stressd/worker/bugs
sed -i "/^\[run\]/a workloads = ['phase-lap']" /etc/stressd/stressd.toml
echo "[tools]
cuda = '/opt/toolkit'
worker = ['/opt/fake_worker', '/var/lib/stressd/worker']" >> /etc/stressd/stressd.toml"#;

/// systemd then starts no unit unasked, and can reach no device or setting of the machine.
const AS_A_CONTAINER: &str = r#"rm -rf /{etc,usr/lib}/systemd/system/*.wants /usr/lib/systemd/system-generators
rm -f /usr/lib/systemd/system/modprobe@.service /usr/{,local/}{,s}bin/nvidia-{smi,modprobe}
mount --bind -o ro /proc/sys /proc/sys
mount -t sysfs -o ro none /sys
mount -t cgroup2 none /sys/fs/cgroup
mkdir layers/dev layers/dev/{pts,shm}
for device in null zero random urandom; do cp -a /dev/$device layers/dev; done
ln -s /proc/self/fd layers/dev/fd
mount --bind layers/dev /dev
mount -t tmpfs none /dev/shm
mount -t tmpfs none /tmp
printf '[Unit]\nWants=systemd-journald.service\n' > /etc/systemd/system/test.target"#;

/// systemd takes over the control group that it starts in, so it gets a new one.
const IN_A_NEW_CONTROL_GROUP: &str = r#"await() { timeout $1 sh -c "until $2; do sleep 0.1; done"; }
export -f await
mkdir groups
mount -t cgroup2 none groups
group=$(mktemp -d groups/stressd-test-XXXXXX)
(
    echo 0 > $group/cgroup.procs
    exec setpriv --pdeathsig KILL unshare --cgroup --pid --uts --ipc --kill-child --mount-proc bash -exc "$1"
) &
await 200 "test -e ended -o ! -e /proc/$!" || true
kill -KILL $! || true
await 20 "grep -q 'populated 0' $group/cgroup.events"
find $group -depth -type d -delete
exit $(cat ended || echo 1)"#;

fn with_the_package() -> Sandbox {
    let sandbox = Sandbox::new();
    // The service's user works in it.
    fs::set_permissions(sandbox.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    let mut build = Command::new(repository("scripts/build-deb"));
    Ran::of(build.arg(sandbox.path("target")).arg(STRESSD)).exits(0);
    sandbox
}

fn install() -> String {
    format!("{SCRATCH_SYSTEM}\n{}", manual_line("install.md", "sudo apt install "))
}

fn in_namespaces(sandbox: &Sandbox, script: &str) -> Command {
    let mut unshare = sandbox.program("unshare");
    unshare.args(["--mount", "--net", "--cgroup", "bash", "-exc", script]);
    unshare
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs root, apt, sudo and dpkg-dev")]
fn as_root_apt_installs_the_package_and_a_purge_leaves_the_findings() {
    let sandbox = with_the_package();
    symlink(repository("corpus"), sandbox.path("shipped")).unwrap();
    let lines = [
        &install(),
        "test $(systemctl is-enabled stressd) = disabled",
        // As the service would have left it.
        "mkdir -p /var/lib/stressd/corpus",
        "cp -r shipped/phase-lap-* /var/lib/stressd/corpus",
        "chown -R stressd: /var/lib/stressd",
        &manual_line("service.md", "sudo -u stressd "),
        "apt-get purge --yes stressd",
        "test ! -e /usr/bin/stressd -a ! -e /etc/stressd",
        "test -e /var/lib/stressd/corpus/phase-lap-*/finding.json",
    ];
    Ran::of(&mut in_namespaces(&sandbox, &lines.join("\n"))).exits(0).prints("phase-lap-hang-");
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs root, apt, sudo, dpkg-dev and systemd")]
fn as_root_systemd_starts_reloads_and_stops_the_service_and_its_journal_has_the_finding() {
    let sandbox = with_the_package();
    symlink(fake_worker(), sandbox.path("fake_worker")).unwrap();
    symlink(tool("nvcc").unwrap().ancestors().nth(2).unwrap(), sandbox.path("toolkit")).unwrap();
    let lines = [
        &install(),
        FAKE_MACHINE,
        AS_A_CONTAINER,
        "(trap 'echo $? > status; journalctl >&2; mv status ended' EXIT",
        "await 30 'systemctl is-active --quiet systemd-journald'",
        &manual_line("service.md", "sudo systemctl enable "),
        "test -e /etc/systemd/system/multi-user.target.wants/stressd.service",
        "await 120 'test -e /var/lib/stressd/corpus/*/report.md'",
        "echo 'no setting' >> /etc/stressd/stressd.toml",
        &manual_line("service.md", "sudo systemctl reload "),
        "await 30 'journalctl -u stressd | grep -q refused'",
        "stressd status || test $? = 1",
        "systemctl stop stressd",
        "systemctl show stressd -p Result -p NRestarts",
        &manual_line("service.md", "sudo journalctl "),
        ") &",
        "exec env -i container=test /usr/lib/systemd/systemd --unit=test.target",
    ];
    let mut unshare = in_namespaces(&sandbox, IN_A_NEW_CONTROL_GROUP);
    let ran = Ran::of(unshare.args(["bash", &lines.join("\n")])).exits(0);
    let ran = ran.prints("Result=success\n").prints("NRestarts=0\n").prints("GPUs: 1 testing");
    let ran = ran.prints("]: found: Hang in phase-lap").prints("]: the reload was refused");
    assert!(!ran.stdout.contains("]: searching"), "{ran:?}");
}
