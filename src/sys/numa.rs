//! NUMA nodes: groups of cores, each with memory that it reads faster than the others do. Only Linux
//! tells of them. Placing threads and pages is advice, so a refusal needs no handling.

use std::path::Path;

use super::limits::{allowed_cpus, cpu_list};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    number: usize,
    /// Those of its CPUs that this process may use.
    cpus: Vec<usize>,
}

/// There are none if the user has placed the memory, as with `numactl`.
pub fn numa_nodes() -> Vec<Node> {
    nodes_under(Path::new("/")).filter(|_| has_default_policy()).unwrap_or_default()
}

#[cfg(target_os = "linux")]
fn has_default_policy() -> bool {
    const MPOL_DEFAULT: libc::c_int = 0;
    let (mut policy, nothing) = (MPOL_DEFAULT, 0_usize);
    // SAFETY: with no mask, address or flags, the call writes only the policy.
    unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, nothing, nothing, nothing, nothing)
    };
    policy == MPOL_DEFAULT
}

#[cfg(not(target_os = "linux"))]
fn has_default_policy() -> bool {
    true
}

fn nodes_under(root: &Path) -> Option<Vec<Node>> {
    let (folder, allowed) = (root.join("sys/devices/system/node"), allowed_cpus(root)?);
    let list = |name: &str| cpu_list(&std::fs::read_to_string(folder.join(name)).ok()?);
    let node = |number| {
        let mut cpus = list(&format!("node{number}/cpulist"))?;
        cpus.retain(|cpu| allowed.contains(cpu));
        (!cpus.is_empty()).then_some(Node { number, cpus })
    };
    let nodes: Vec<_> = list("has_memory")?.into_iter().filter_map(node).collect();
    // Each node gets as many threads, so on an uneven layout some would crowd onto few cores.
    nodes.iter().all(|node| node.cpus.len() * nodes.len() == allowed.len()).then_some(nodes)
}

#[cfg(target_os = "linux")]
impl Node {
    /// Keeps the calling thread on this node's cores.
    pub fn confine_thread(&self) {
        let mask = bit_mask(&self.cpus);
        // SAFETY: the call reads as many bytes as the mask has.
        unsafe { libc::sched_setaffinity(0, size_of_val(&mask[..]), mask.as_ptr().cast()) };
    }

    pub fn runs_this_thread(&self) -> bool {
        // SAFETY: it has no preconditions.
        self.cpus.contains(&(unsafe { libc::sched_getcpu() } as usize))
    }

    /// Moves the pages of `bytes` here. Those of a mapped file are read first, since only then can they move.
    pub fn attract(&self, bytes: &[u8]) {
        const MPOL_PREFERRED: usize = 1;
        const MPOL_MF_MOVE: usize = 2;
        let (page, mask) = (super::page_bytes(), bit_mask(&[self.number]));
        let pages = bytes.get(bytes.as_ptr().align_offset(page)..).unwrap_or_default();
        std::hint::black_box(pages.iter().step_by(page).fold(0, |all, byte| all | byte));
        let (len, bits) = (pages.len() - pages.len() % page, 64 * mask.len() + 1);
        // SAFETY: the range is mapped, moving changes none of its bytes, and the call reads one bit
        // less of the mask than it is told.
        unsafe {
            libc::syscall(
                libc::SYS_mbind,
                pages.as_ptr(),
                len,
                MPOL_PREFERRED,
                mask.as_ptr(),
                bits,
                MPOL_MF_MOVE,
            )
        };
    }
}

#[cfg(target_os = "linux")]
fn bit_mask(numbers: &[usize]) -> Vec<u64> {
    let mut mask = vec![0; numbers.iter().max().map_or(0, |last| last / 64 + 1)];
    numbers.iter().for_each(|number| mask[number / 64] |= 1 << (number % 64));
    mask
}

#[cfg(not(target_os = "linux"))]
impl Node {
    pub fn confine_thread(&self) {}

    pub fn runs_this_thread(&self) -> bool {
        false
    }

    pub fn attract(&self, _bytes: &[u8]) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_count_if_they_have_memory_and_equal_shares_of_the_allowed_cpus() {
        let nodes = |allowed: &str| {
            let root = super::super::limits::tests::tree(&[
                ("proc/self/status", &format!("Cpus_allowed_list:\t{allowed}\n")),
                ("sys/devices/system/node/has_memory", "0-1,3-4\n"),
                ("sys/devices/system/node/node0/cpulist", "0-2\n"),
                ("sys/devices/system/node/node1/cpulist", "3-4\n"),
                ("sys/devices/system/node/node2/cpulist", "8\n"),
                ("sys/devices/system/node/node3/cpulist", "5-6\n"),
                ("sys/devices/system/node/node4/cpulist", "\n"),
            ]);
            nodes_under(root.path())
        };
        let expected = [Node { number: 0, cpus: vec![1, 2] }, Node { number: 3, cpus: vec![5, 6] }];
        assert_eq!(nodes("1-2,5-6").unwrap(), expected);
        assert_eq!(["1-2,6", "1-2,5-6,8"].map(nodes), [None, None]);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_confined_thread_runs_on_its_node() {
        for cpu in allowed_cpus(Path::new("/")).unwrap().into_iter().take(4) {
            let node = Node { number: 0, cpus: vec![cpu] };
            let confined =
                std::thread::spawn(move || (node.confine_thread(), node.runs_this_thread()).1);
            assert!(confined.join().unwrap());
        }
    }
}
