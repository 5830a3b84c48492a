#![no_main]
ravelin_fuzz::fuzz!(ravelin_platform::fuzz::MAILBOX);
