//! Real servers serve their own clients. Each script in `tests/servers` defines `start`, which
//! returns once the server answers on `$PORT`, and `clients`, which uses it and then stops it.

use std::process::Command;

use crate::harness::{Run, Site};

const REDIS: &str = include_str!("../servers/redis.sh");
const NGINX: &str = include_str!("../servers/nginx.sh");
const POSTGRESQL: &str = include_str!("../servers/postgresql.sh");

/// A sandbox has all ports to itself.
const PORT: u16 = 8000;

/// Runs `steps` with the functions of `script`, as an ordinary user inside.
fn serve(site: &Site, options: &[&str], script: &str, steps: &str) -> Command {
    let script = format!("cd \"$(mktemp -d)\"\nPORT={PORT}\n{script}\n{steps}");
    site.sandbox(&[&["--user", "nobody"], options].concat(), &["bash", "-euc", &script])
}

sandbox_tests! {
    fn redis_serves_clients_inside(site: &Site) {
        let said = serve(site, &[], REDIS, "start; clients").succeeds();
        assert_eq!(said, "OK\n1000\nBackground saving started\nhello\n");
    }

    fn nginx_serves_clients_inside(site: &Site) {
        let said = serve(site, &[], NGINX, "start; clients").succeeds();
        assert_eq!(said, "hello\nbehind the proxy\n200\nagain\n");
    }

    fn postgresql_serves_clients_inside(site: &Site) {
        let said = serve(site, &[], POSTGRESQL, "start; clients").succeeds();
        assert_eq!(said, "number of transactions actually processed: 100/100\n100000\n100\n");
    }
}
