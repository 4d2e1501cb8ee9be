//! A process's descendants.

use std::collections::HashMap;

/// Every live process below `root`.
pub fn descendants(root: i32) -> Vec<i32> {
    let mut children: HashMap<i32, Vec<i32>> = HashMap::new();
    for stat in procfs::process::all_processes()
        .into_iter()
        .flatten()
        .filter_map(|process| process.ok()?.stat().ok())
    {
        children.entry(stat.ppid).or_default().push(stat.pid);
    }
    let mut found = children.remove(&root).unwrap_or_default();
    let mut visited = 0;
    while let Some(pid) = found.get(visited) {
        let below = children.remove(pid).unwrap_or_default();
        found.extend(below);
        visited += 1;
    }
    found
}
