//! Entries of the syscall table, and the macro that makes them from typed handlers.

use ravelin_abi::arch::Sysno;

use crate::arg::{Arg, Return};
use crate::prelude::*;

/// How much of a syscall works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Full,
    /// Works, but for what the text says.
    Partial(&'static str),
    /// Always fails with this error, on purpose, for the reason given.
    Refused(Errno, &'static str),
    /// Fails with `ENOSYS`.
    Missing,
}

/// One syscall.
#[derive(Clone, Copy)]
pub struct Entry {
    pub sysno: Sysno,
    pub support: Support,
    pub(crate) call: fn(&CurrentTask, &[u64; 6]) -> Result<u64>,
    pub(crate) describe: fn(&CurrentTask, &[u64; 6]) -> Description,
}

/// A call, as `--strace` prints it.
pub struct Description {
    pub args: Vec<String>,
    pub returns_address: bool,
}

impl Description {
    /// A call whose argument types are not known.
    pub fn raw(_task: &CurrentTask, args: &[u64; 6]) -> Self {
        Self { args: args.iter().map(|arg| format!("{arg:#x}")).collect(), returns_address: false }
    }
}

/// A function of the calling task and up to six [`Arg`]s.
pub trait Handler<Args> {
    fn call(self, task: &CurrentTask, args: &[u64; 6]) -> Result<u64>;

    fn describe(self, task: &CurrentTask, args: &[u64; 6]) -> Description;
}

macro_rules! handlers {
    ($(($($arg:ident $index:tt),*))*) => {$(
        impl<Function, Output: Return, $($arg: Arg),*> Handler<($($arg,)*)> for Function
        where
            Function: FnOnce(&CurrentTask, $($arg),*) -> Result<Output>,
        {
            fn call(self, task: &CurrentTask, _args: &[u64; 6]) -> Result<u64> {
                let output = self(task, $($arg::decode(_args[$index])?.resolve(task)?),*)?;
                Ok(output.present(task).encode())
            }

            fn describe(self, _task: &CurrentTask, _args: &[u64; 6]) -> Description {
                let args = vec![$($arg::show(_args[$index], _task)),*];
                Description { args, returns_address: Output::IS_ADDRESS }
            }
        }
    )*};
}

handlers! {
    ()
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}

/// Makes a slice of [`Entry`] from lines of `name => full(handler)`,
/// `name => partial(handler, "caveat")` and `name => refused(ERRNO, "reason")`.
macro_rules! syscalls {
    ($($name:ident => $level:ident($($detail:tt)*),)*) => {
        &[$(syscalls!(@$level $name $($detail)*)),*]
    };
    (@full $name:ident $handler:path) => {
        syscalls!(@served $name $handler, $crate::Support::Full)
    };
    (@partial $name:ident $handler:path, $caveat:literal) => {
        syscalls!(@served $name $handler, $crate::Support::Partial($caveat))
    };
    (@refused $name:ident $errno:ident, $reason:literal) => {
        $crate::Entry {
            sysno: ravelin_abi::arch::Sysno::$name,
            support: $crate::Support::Refused(ravelin_abi::Errno::$errno, $reason),
            call: |_, _| Err(ravelin_abi::Errno::$errno),
            describe: $crate::entry::Description::raw,
        }
    };
    (@served $name:ident $handler:path, $support:expr) => {
        $crate::Entry {
            sysno: ravelin_abi::arch::Sysno::$name,
            support: $support,
            call: |task, args| $crate::entry::Handler::call($handler, task, args),
            describe: |task, args| $crate::entry::Handler::describe($handler, task, args),
        }
    };
}
