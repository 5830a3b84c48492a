//! Sockets: addresses, messages and options.
