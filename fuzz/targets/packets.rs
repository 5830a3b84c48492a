#![no_main]
ravelin_fuzz::fuzz!(ravelin_sentry::fuzz::PACKETS);
