//! The cache and the stream against faulty disks.
