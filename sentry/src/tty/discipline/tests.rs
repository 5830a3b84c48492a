use ravelin_abi::raw::{ECHO, ECHOKE, ECHOPRT, IUTF8, IXANY, NOFLSH, VMIN, XTABS};
use ravelin_abi::signal::Signal;

use super::*;

fn with(change: impl FnOnce(&mut Termios)) -> Discipline {
    let mut settings = Termios::default();
    change(&mut settings);
    Discipline::new(settings)
}

fn read(discipline: &mut Discipline, len: usize) -> Option<String> {
    let mut buffer = vec![0; len];
    let len = discipline.read(&mut buffer)?;
    Some(String::from_utf8_lossy(&buffer[..len]).into())
}

fn shown(discipline: &mut Discipline) -> String {
    let mut buffer = vec![0; discipline.output_len()];
    discipline.transmit(&mut buffer);
    String::from_utf8_lossy(&buffer).into()
}

/// Types `keys`, and checks the first line that is read and all that is echoed.
#[track_caller]
fn check(mut discipline: Discipline, keys: &str, line: &str, echo: &str) {
    assert_eq!(discipline.receive(keys.as_bytes()), keys.len());
    assert_eq!(read(&mut discipline, 100).as_deref(), Some(line));
    assert_eq!(shown(&mut discipline), echo);
}

#[test]
fn only_finished_lines_are_read_and_one_at_a_time() {
    let mut discipline = Discipline::default();
    discipline.receive(b"one\rtwo\nthr");
    assert_eq!(discipline.input_len(), 8);
    assert_eq!(read(&mut discipline, 100).unwrap(), "one\n");
    assert_eq!(read(&mut discipline, 2).unwrap(), "tw");
    assert_eq!(read(&mut discipline, 100).unwrap(), "o\n");
    assert_eq!(read(&mut discipline, 100), None);
}

#[test]
fn end_of_file_pushes_a_line_and_alone_reads_as_nothing() {
    let mut discipline = Discipline::default();
    discipline.receive(b"ab\x04\x04");
    assert_eq!(read(&mut discipline, 2).unwrap(), "ab");
    assert_eq!(read(&mut discipline, 2).unwrap(), "");
    assert_eq!(read(&mut discipline, 2), None);
}

#[test]
fn erase_rubs_out_as_many_columns_as_were_echoed() {
    check(Discipline::default(), "ab\x7f\n", "a\n", "ab\x08 \x08\r\n");
    check(Discipline::default(), "\x01\x7f\x7f\n", "\n", "^A\x08 \x08\x08 \x08\r\n");
    check(Discipline::default(), "abcde\t\x7f\n", "abcde\n", "abcde\t\x08\x08\x08\r\n");
    check(with(|it| it.input |= IUTF8), "é\x7f\n", "\n", "é\x08 \x08\r\n");
}

#[test]
fn erasing_a_tab_allows_for_the_prompt() {
    let mut discipline = Discipline::default();
    discipline.write(b"name: ");
    check(discipline, "\t\x7f\n", "\n", "name: \t\x08\x08\r\n");
}

#[test]
fn word_erase_takes_trailing_blanks_and_one_word() {
    check(with(|it| it.local &= !ECHO), "one two_2  \x17\n", "one \n", "");
}

#[test]
fn kill_and_reprint_follow_the_echo_flags() {
    check(with(|it| it.local &= !ECHOKE), "ab\x15c\n", "c\n", "ab^U\r\nc\r\n");
    check(with(|it| it.local |= ECHOPRT), "abc\x7f\x7fd\n", "ad\n", "abc\\cb/d\r\n");
    check(Discipline::default(), "ab\x12\n", "ab\n", "ab^R\r\nab\r\n");
}

#[test]
fn a_quoted_key_loses_its_meaning() {
    check(Discipline::default(), "\x16\x03\n", "\x03\n", "^\x08^C\r\n");
}

#[test]
fn interrupt_signals_and_flushes_unless_told_not_to() {
    let mut discipline = Discipline::default();
    discipline.receive(b"lost\n\x03");
    assert_eq!(discipline.take_signals(), Signal::SIGINT.into());
    assert_eq!(read(&mut discipline, 100), None);
    check(with(|it| it.local |= NOFLSH), "a\x1ab\n", "ab\n", "a^Zb\r\n");
}

#[test]
fn an_overlong_line_is_cut_but_can_still_end() {
    let mut discipline = with(|it| it.local &= !ECHO);
    discipline.receive(&[b'x'; 5000]);
    discipline.receive(b"\nnext\n");
    assert_eq!(read(&mut discipline, 8192).unwrap(), "x".repeat(4095) + "\n");
    assert_eq!(read(&mut discipline, 8192).unwrap(), "next\n");
}

#[test]
fn raw_input_is_held_back_rather_than_lost() {
    let mut discipline = with(|it| it.local = 0);
    let taken: usize = (0..4).map(|_| discipline.receive(&[b'x'; 10_000])).sum();
    assert_eq!(taken, INPUT_LIMIT + BACKLOG_LIMIT);
    let all: String = std::iter::from_fn(|| read(&mut discipline, 1000)).collect();
    assert_eq!(all.len(), taken);
}

#[test]
fn switching_modes_keeps_what_was_typed() {
    let mut discipline = Discipline::default();
    discipline.receive(b"abc");
    discipline.configure(Termios { local: 0, ..Termios::default() });
    assert_eq!(read(&mut discipline, 1).unwrap(), "a");
    discipline.configure(Termios::default());
    assert_eq!(read(&mut discipline, 100).unwrap(), "bc");
}

#[test]
fn raw_input_is_ready_once_the_minimum_is_there() {
    let mut discipline = with(|it| (it.local, it.chars[VMIN as usize]) = (0, 2));
    discipline.receive(b"a");
    assert!(!discipline.has_input());
    discipline.receive(b"b");
    assert!(discipline.has_input());
}

#[test]
fn stopping_the_flow_holds_output_and_echo() {
    let mut discipline = Discipline::default();
    discipline.receive(b"a\x13b");
    assert_eq!(discipline.write(b"x"), 0);
    assert_eq!(shown(&mut discipline), "a");
    assert_eq!(discipline.take_status(), raw::TIOCPKT_STOP as u8);
    discipline.receive(b"\x11");
    assert_eq!(shown(&mut discipline), "b");
    check(with(|it| it.input |= IXANY), "\x13a\n", "a\n", "a\r\n");
}

#[test]
fn output_expands_newlines_and_tabs() {
    let mut discipline = with(|it| it.output |= XTABS);
    discipline.write(b"ab\tc\n\t");
    assert_eq!(shown(&mut discipline), "ab      c\r\n        ");
}
