//! What Linux's `/proc` and `/sys` say about memory and cores. `root` is `/` except in tests.

#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

use std::collections::HashSet;
use std::path::{Path, PathBuf};

fn read(path: PathBuf) -> Option<String> {
    std::fs::read_to_string(path).ok()
}

/// The number after `key` on the line that starts with it.
fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(key)).then(|| words.next()))??.parse().ok()
}

pub fn proc_field(root: &Path, file: &str, key: &str) -> Option<u64> {
    field(&read(root.join("proc").join(file))?, key)
}

/// What the machine has free, or less if a control group above this process allows less.
pub fn available_memory(root: &Path) -> Option<u64> {
    let mut available = proc_field(root, "meminfo", "MemAvailable:")? << 10;
    for line in read(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (mount, group, limits, used) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            // Above `memory.high` the kernel does not end a process, but it slows it to a crawl.
            [_, "", group] => ("sys/fs/cgroup", group, &["memory.max", "memory.high"][..], "anon"),
            [_, kinds, group] if kinds.split(',').any(|kind| kind == "memory") => {
                ("sys/fs/cgroup/memory", group, &["memory.limit_in_bytes"][..], "total_rss")
            }
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(mount).join(group);
            let number = |name| read(folder.join(name))?.trim().parse::<u64>().ok();
            let Some(limit) = limits.iter().filter_map(number).min() else { continue };
            // The group's page cache is given up on demand, so it does not count as used.
            let used = read(folder.join("memory.stat")).and_then(|stat| field(&stat, used));
            available = available.min(limit.saturating_sub(used.unwrap_or(0)));
        }
    }
    Some(available)
}

/// The numbers in a list such as `0-3,8`.
pub fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(numbers)
}

/// The CPUs that this process may run on.
pub fn allowed_cpus(root: &Path) -> Option<Vec<usize>> {
    let status = read(root.join("proc/self/status"))?;
    cpu_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)
}

/// The physical cores behind those.
pub fn allowed_cores(root: &Path) -> Option<usize> {
    let siblings = |cpu| {
        read(root.join(format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")))
    };
    let cores: HashSet<_> = allowed_cpus(root)?.into_iter().filter_map(siblings).collect();
    (!cores.is_empty()).then_some(cores.len())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        root
    }

    const MEMINFO: (&str, &str) = ("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:   8000 kB\n");

    #[test]
    fn the_tightest_limit_wins() {
        assert_eq!(available_memory(tree(&[MEMINFO]).path()), Some(8000 << 10));
        let second_version = tree(&[
            MEMINFO,
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon_thp 7\nanon 1000\nfile 3000\n"),
        ]);
        assert_eq!(available_memory(second_version.path()), Some(4000));
        std::fs::write(second_version.path().join("sys/fs/cgroup/pod/memory.high"), "3500\n")
            .unwrap();
        assert_eq!(available_memory(second_version.path()), Some(2500));
        let first_version = tree(&[
            MEMINFO,
            ("proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/docker/hidden\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n"),
        ]);
        assert_eq!(available_memory(first_version.path()), Some(7000));
    }

    #[test]
    fn sibling_threads_are_one_core() {
        let root = tree(&[
            ("proc/self/status", "Name:\tx\nCpus_allowed_list:\t0-1,4\n"),
            ("sys/devices/system/cpu/cpu0/topology/thread_siblings_list", "0,4\n"),
            ("sys/devices/system/cpu/cpu1/topology/thread_siblings_list", "1,5\n"),
            ("sys/devices/system/cpu/cpu2/topology/thread_siblings_list", "2,6\n"),
            ("sys/devices/system/cpu/cpu4/topology/thread_siblings_list", "0,4\n"),
        ]);
        assert_eq!(allowed_cores(root.path()), Some(2));
    }
}
