//! Every workload.

use crate::calls::KIB;
use crate::driver::Work::{self, *};
use crate::fio::Job;
use crate::jobs::{self, View};
use crate::lifecycle::Which;
use crate::mix::{FILES_OF_A_SIZE, MAKE_SMALL, Mix, SIZES};
use crate::programs::Program;
use crate::trees::Tree;
use crate::workload::Group::{
    self, Cold, Disk, Lifecycle, Mount, Programs, Sandbox, Sizes, Warm, Write,
};
use crate::workload::{Timed, Workload};

const fn other(group: Group, name: &'static str, tree: Tree, timed: Timed) -> Workload {
    let (before, target, is_aside) = (&[], None, false);
    Workload {
        group,
        name,
        tree,
        before,
        timed,
        on_tmpfs: false,
        snapshots: false,
        target,
        is_aside,
    }
}

const fn job(name: &'static str, job: jobs::Job) -> Workload {
    let timed = Timed::Job(job, View::Fresh);
    Workload { target: Some(3.0), ..other(Group::Jobs, name, Tree::Small, timed) }
}

const fn job_aside(name: &'static str, aside: jobs::Job) -> Workload {
    Workload { target: None, is_aside: true, ..job(name, aside) }
}

const fn repeated(name: &'static str, job: jobs::Job) -> Workload {
    other(Group::Workspace, name, Tree::Small, Timed::Job(job, View::Warm))
}

const fn pass(group: Group, name: &'static str, before: &'static [Work], timed: Work) -> Workload {
    let tree = match group {
        Sandbox => Tree::Sandbox,
        Sizes => Tree::Sizes,
        Programs => Tree::Programs,
        Group::Fio => Tree::Small,
        Disk => Tree::Huge,
        _ => Tree::Full,
    };
    Workload { before, ..other(group, name, tree, Timed::Pass(timed)) }
}

const fn sandbox(name: &'static str, before: &'static [Work], timed: Mix) -> Workload {
    pass(Sandbox, name, before, Mixed(timed))
}

const fn read_size<const INDEX: usize>(name: &'static str) -> Workload {
    let warming = &const { [Mixed(Mix::ReadSize(SIZES[INDEX]))] };
    pass(Sizes, name, warming, warming[0])
}

const fn write_size<const INDEX: usize>(name: &'static str) -> Workload {
    pass(Sizes, name, &[], Mixed(Mix::Make { count: FILES_OF_A_SIZE, size: SIZES[INDEX] }))
}

const fn fio(
    name: &'static str,
    before: &'static [Work],
    pattern: &'static str,
    depth: usize,
) -> Workload {
    pass(Group::Fio, name, before, Fio(Job { pattern, depth, seed: 1 }))
}

const fn overwrite(seed: u8) -> Work {
    Fio(Job { pattern: "randwrite", depth: 32, seed })
}

const WRITTEN: &[Work] = &[WriteLargeBlocks];
const OVERWRITTEN: &[Work] = &[WriteLargeBlocks, overwrite(2), overwrite(3)];

pub(crate) static CATALOGUE: &[Workload] = &[
    job("git-status", jobs::GIT_STATUS),
    job("grep", jobs::GREP),
    job("untar", jobs::UNTAR),
    job("checkout", jobs::CHECKOUT),
    job("remove", jobs::REMOVE),
    job("venv", jobs::VENV),
    job("make", jobs::MAKE),
    job_aside("npm-install", jobs::NPM_INSTALL),
    job_aside("cargo-build", jobs::CARGO_BUILD),
    repeated("git-status", jobs::GIT_STATUS),
    repeated("grep", jobs::GREP),
    repeated("untar", jobs::UNTAR),
    repeated("checkout", jobs::CHECKOUT),
    repeated("remove", jobs::REMOVE),
    repeated("venv", jobs::VENV),
    repeated("make", jobs::MAKE),
    pass(Warm, "list", &[List; 2], List),
    pass(Warm, "read", &[Read; 2], Read),
    pass(Warm, "read-threads", &[ReadThreads; 2], ReadThreads),
    pass(Warm, "missing", &[Missing; 2], Missing),
    pass(Warm, "read-big", &[ReadBig; 2], ReadBig),
    pass(Cold, "list", &[], List),
    pass(Cold, "read", &[], Read),
    pass(Cold, "missing", &[], Missing),
    pass(Cold, "read-big", &[], ReadBig),
    pass(Write, "create", &[], Create),
    pass(Write, "rename", &[Create], Rename),
    pass(Write, "delete", &[Create, Rename], Delete),
    pass(Write, "append-lower", &[], AppendLower),
    pass(Write, "delete-lower", &[], DeleteLower),
    pass(Write, "write-1m", &[], WriteLargeBlocks),
    pass(Write, "write-4k", &[], WriteSmallBlocks),
    other(Mount, "small", Tree::Small, Timed::Mount),
    other(Mount, "full", Tree::Full, Timed::Mount),
    sandbox("scan", &[], Mix::Scan),
    sandbox("read-py", &[], Mix::ReadSources),
    sandbox("read-py-threads", &[], Mix::ReadSourcesOnThreads),
    sandbox("read-random", &[], Mix::ReadAtRandom),
    sandbox("walk", &[], Mix::Walk),
    sandbox("create-4k", &[], MAKE_SMALL),
    sandbox("create-64k", &[], Mix::Make { count: 100, size: 64 * KIB }),
    sandbox("fsync", &[], Mix::WriteAndSync),
    Workload {
        on_tmpfs: true,
        tree: Tree::Small,
        ..sandbox("fsync-tmpfs", &[], Mix::WriteAndSync)
    },
    sandbox("read-back", &[Mixed(Mix::WriteAndSync)], Mix::ReadBack),
    sandbox("mmap", &[Mixed(Mix::WriteAndSync)], Mix::MapBack),
    sandbox("delete-4k", &[Mixed(MAKE_SMALL)], Mix::DeleteMade),
    sandbox("rename-4k", &[Mixed(MAKE_SMALL)], Mix::RenameMade),
    sandbox("mixed", &[], Mix::ReadAndWrite),
    read_size::<0>("reads-1b"),
    read_size::<1>("reads-1k"),
    read_size::<2>("reads-4k"),
    read_size::<3>("reads-8k"),
    read_size::<4>("reads-50k"),
    read_size::<5>("reads-100k"),
    write_size::<0>("writes-1b"),
    write_size::<1>("writes-1k"),
    write_size::<2>("writes-4k"),
    write_size::<3>("writes-8k"),
    write_size::<4>("writes-50k"),
    write_size::<5>("writes-100k"),
    pass(Programs, "python", &[], Run(Program::Python)),
    pass(Programs, "git-status", &[], Run(Program::GitStatus)),
    pass(Programs, "untar", &[], Run(Program::Untar)),
    Workload { target: Some(1.1), ..pass(Programs, "build", &[], Run(Program::Build)) },
    fio("seq-read-8", WRITTEN, "read", 8),
    fio("seq-read-1", WRITTEN, "read", 1),
    fio("seq-write-8", &[], "write", 8),
    fio("seq-write-1", &[], "write", 1),
    fio("rand-read-32", WRITTEN, "randread", 32),
    fio("rand-read-1", WRITTEN, "randread", 1),
    fio("rand-write-32", WRITTEN, "randwrite", 32),
    fio("rand-write-1", WRITTEN, "randwrite", 1),
    fio("overwritten", OVERWRITTEN, "read", 1),
    Workload { snapshots: true, ..fio("snapshotted", OVERWRITTEN, "read", 1) },
    pass(Disk, "copy-up", &[], AppendBig),
    other(Disk, "build-steps", Tree::Small, Timed::BuildSteps),
    Workload {
        target: Some(0.1),
        ..other(Lifecycle, "unmount-clean", Tree::Small, Timed::Unmount(Which::Clean))
    },
    other(Lifecycle, "unmount-all", Tree::Small, Timed::Unmount(Which::AllDirty)),
];
