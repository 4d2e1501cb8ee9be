//! What Slurm's commands are asked, through stand-ins for a cluster that is not the default one.

use crate::support::{ONE, QUICK, Scratch};

/// Its nodes have four CPUs.
fn far_cluster() -> Scratch {
    let scratch = Scratch::with(QUICK);
    scratch.script(
        "bin/sbatch",
        "echo \"$*\" >> asked\n\
        for word; do case $word in --cpus-per-task=[5-9]) echo 'CPU count per node can not be satisfied' >&2; exit 1;;\n\
        --job-name=*) name=${word#*=};; esac; done\n\
        echo \"7 $name\" > queue; (sleep 2; bash \"${@: -1}\"; : > queue) > /dev/null 2>&1 &\necho '7;far'",
    );
    scratch.script("bin/squeue", "[ -z \"$SQUEUE_STATES\" ] && [[ $* = *--clusters=far* ]] && echo 'CLUSTER: far' && cat queue; true");
    let path = format!(
        "{}:{}",
        scratch.path("bin").display(),
        std::env::var("PATH").unwrap()
    );
    scratch.set("PATH", path).set("SQUEUE_STATES", "PENDING")
}

#[test]
fn jobs_get_enough_cpus_and_are_followed_on_their_cluster() {
    let scratch = far_cluster();
    scratch
        .sweep(&format!("{ONE} --set 'slurm.sbatch-args=-M far'"))
        .exits(0)
        .says("4 CPUs of the 5")
        .omits("ended early");
    let asked = scratch.read("asked");
    assert!(
        asked.starts_with("--cpus-per-task=5 ") && asked.lines().count() == 2,
        "{asked}"
    );

    let own = far_cluster();
    own.sweep(&format!(
        "{ONE} --set 'slurm.sbatch-args=--clusters=far -c2'"
    ))
    .exits(0);
    assert!(!own.read("asked").contains("--cpus-per-task"));
}
