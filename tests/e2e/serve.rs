//! `ravelin serve`, through E2B's own SDKs. The tests themselves are in `tests/serve/`.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::{Run, Site, cannot_run};

fn run(site: &Site, wrapper: &[&str], modules: &[&str]) {
    client(site, wrapper, modules).map(|mut it| it.succeeds());
}

/// The client runs as whoever runs the tests, and starts the server as the site's user.
pub fn client(site: &Site, wrapper: &[&str], modules: &[&str]) -> Option<Command> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    if !root.join("target/e2b/installed").exists() {
        cannot_run("it needs the SDKs that tests/serve/install fetches");
        return None;
    }
    let uid = site.native(&["id", "-u"]).succeeds();
    let args = [wrapper, &["python3", "-B", "-m", "unittest", "--failfast"], modules].concat();
    let mut python = Command::new(args[0]);
    python.args(&args[1..]).current_dir(root.join("tests/serve")).process_group(0);
    python.env("PYTHONPATH", root.join("target/e2b/python"));
    python.env("RAVELIN", &site.binary).env("SERVER_UID", uid.trim());
    python.env("RAVELIN_PLATFORM", format!("{:?}", site.platform).to_lowercase());
    python.stdout(Stdio::piped()).stderr(Stdio::piped());
    Some(python)
}

sandbox_tests! {
    fn the_python_sdk_runs_commands_and_moves_files(site: &Site) is slowest {
        run(site, &[], &["test_commands", "test_files", "test_ports"]);
    }

    fn sandboxes_live_and_end_within_their_templates(site: &Site) is slowest {
        run(site, &[], &["test_sandboxes", "test_templates", "test_review"]);
    }

    fn sandboxes_are_paused_to_disk_forked_and_snapshotted(site: &Site) is slowest {
        run(site, &[], &["test_pauses", "test_snapshots"]);
    }

    fn bad_requests_and_stalled_clients_do_no_harm(site: &Site) is slowest {
        run(site, &[], &["test_bad_input"]);
    }

    fn the_async_sdk_works(site: &Site) is slow {
        run(site, &[], &["test_async"]);
    }

    fn every_method_of_the_sdks_works_or_is_listed_as_not_served(site: &Site) is slowest {
        run(site, &[], &["test_methods"]);
    }

    fn volumes_are_shared_and_lead_nowhere_else(site: &Site) is slowest {
        run(site, &[], &["test_volumes"]);
    }

    fn networks_change_logs_are_kept_and_the_user_has_sudo(site: &Site) is slowest {
        run(site, &[], &["test_network", "test_logs", "test_ranges", "test_user"]);
    }

    fn rules_put_stored_secrets_into_requests(site: &Site) is slowest {
        run(site, &[], &["test_secrets"]);
    }

    fn two_hundred_sandboxes_run_commands_at_once(site: &Site) is long {
        run(site, &[], &["test_crowd"]);
    }
}

site_tests! { |site| run(site, &[], &["stalls"]);
    #[ignore = "it waits for a minute"]
    clients_that_stall_are_cut_off: Seccomp Ordinary
}

site_tests! { |site| run(site, &[], &["test_restarts"]);
    sandboxes_and_snapshots_outlast_their_server: Seccomp Ordinary
}

site_tests! { |site| run(site, &[], &["test_keys.Keys"]);
    each_key_has_its_own_things_and_certificates_are_renewed: Seccomp Ordinary
}

site_tests! { |site| run(site, &[], &["test_replicas.Quick"]);
    replicas_hand_their_sandboxes_to_each_other: Seccomp Ordinary
}

site_tests! { |site| run(site, &[], &["test_keys", "test_replicas"]);
    #[ignore = "it starts some forty servers"]
    replicas_and_keys_work_in_every_respect: Seccomp Ordinary
}

site_tests! { |site| run(site, &[], &["test_builds"]);
    clients_build_templates_that_start_warm: Seccomp Ordinary,
    #[ignore = "it repeats the ordinary user's test"]
    clients_build_templates_on_kvm: Kvm Root
}

site_tests! { |site| run(site, &[], &["test_interpreter"]);
    the_code_interpreter_runs_cells: Seccomp Ordinary,
    #[ignore = "it repeats the ordinary user's test"]
    the_code_interpreter_runs_cells_as_root: Seccomp Root
}

site_tests! { |site| run(site, &[], &["interpreters.OnHost"]);
    #[ignore = "pip takes a minute to install the packages"]
    the_code_interpreter_is_installed_on_the_host: Seccomp Ordinary
}

site_tests! { |site| run(site, &[], &["interpreters.OnImage"]);
    #[ignore = "pip takes a minute to install the packages"]
    the_code_interpreter_is_installed_in_an_image: Seccomp Ordinary
}

// It takes root to read a Sentry's memory, and to give sandboxes cgroups.
site_tests! { |site| run(site, &[], &["test_running"]);
    the_server_keeps_its_secrets_and_leaves_nothing: Seccomp Root
}

site_tests! { |site| run(site, &["unshare", "--net", "--mount"], &["isolated"]);
    guests_reach_neither_the_api_nor_its_templates: Seccomp Root
}

site_tests! { |site| run(site, &["unshare", "--net", "--mount"], &["domain"]);
    clients_find_the_server_by_its_domain_over_tls: Seccomp Root
}
