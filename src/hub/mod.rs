//! Finding and downloading models.
