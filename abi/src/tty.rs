//! Terminal settings: termios(3) and ioctl_tty(2).

use crate::raw;

/// How many control characters the kernel's `termios` has. The C library's has more.
const CONTROL_CHARS: usize = raw::NCCS as usize;

layouts! {
    /// The kernel's `termios`. The flag words hold the constants of [`raw`].
    pub struct Termios {
        pub input: u32,
        pub output: u32,
        pub control: u32,
        pub local: u32,
        pub discipline: u8,
        pub chars: [u8; CONTROL_CHARS],
    }

    /// `termios2`, which adds speeds in bits a second.
    pub struct Termios2 {
        pub termios: Termios,
        pub input_speed: u32,
        pub output_speed: u32,
    }

    /// System V's `termio`: the low halves of the flags, and the first control characters.
    pub struct Termio {
        pub flags: [u16; 4],
        pub discipline: u8,
        pub chars: [u8; 8],
        pub padding: u8,
    }

    #[derive(Default)]
    pub struct WindowSize {
        pub rows: u16,
        pub columns: u16,
        pub width: u16,
        pub height: u16,
    }
}

impl Termios {
    /// The value of a control character that is switched off.
    pub const DISABLED: u8 = 0;

    /// The control character at `index`, such as `VINTR`.
    pub const fn char(&self, index: u32) -> u8 {
        self.chars[index as usize]
    }

    /// Whether `byte` is the control character at `index`.
    pub const fn is(&self, index: u32, byte: u8) -> bool {
        byte != Self::DISABLED && self.char(index) == byte
    }

    pub const fn has_input(&self, flags: u32) -> bool {
        self.input & flags != 0
    }

    pub const fn has_output(&self, flags: u32) -> bool {
        self.output & flags != 0
    }

    pub const fn has_local(&self, flags: u32) -> bool {
        self.local & flags != 0
    }

    /// These settings, with the parts that `termio` knows replaced.
    pub fn with_termio(mut self, termio: Termio) -> Self {
        let words = [&mut self.input, &mut self.output, &mut self.control, &mut self.local];
        for (word, low) in words.into_iter().zip(termio.flags) {
            *word = *word & !0xffff | u32::from(low);
        }
        self.discipline = termio.discipline;
        self.chars[..termio.chars.len()].copy_from_slice(&termio.chars);
        self
    }
}

/// The settings of a new pseudo-terminal.
impl Default for Termios {
    fn default() -> Self {
        let echo = raw::ECHO | raw::ECHOE | raw::ECHOK | raw::ECHOCTL | raw::ECHOKE;
        Self {
            input: raw::ICRNL | raw::IXON,
            output: raw::OPOST | raw::ONLCR,
            control: raw::B38400 | raw::CS8 | raw::CREAD,
            local: raw::ISIG | raw::ICANON | raw::IEXTEN | echo,
            discipline: 0,
            chars: *b"\x03\x1c\x7f\x15\x04\0\x01\0\x11\x13\x1a\0\x12\x0f\x17\x16\0\0\0",
        }
    }
}

impl Termios2 {
    /// Makes the speeds agree with the speed codes in the control flags, unless those are `BOTHER`.
    pub fn with_coded_speeds(self) -> Self {
        let control = self.termios.control;
        let output_speed = speed(control & raw::CBAUD).unwrap_or(self.output_speed);
        let input_speed = match control >> raw::IBSHIFT & raw::CBAUD {
            raw::B0 => output_speed,
            code => speed(code).unwrap_or(self.input_speed),
        };
        Self { input_speed, output_speed, ..self }
    }
}

impl From<Termios> for Termios2 {
    fn from(termios: Termios) -> Self {
        Self { termios, input_speed: 0, output_speed: 0 }.with_coded_speeds()
    }
}

impl From<Termios> for Termio {
    fn from(from: Termios) -> Self {
        Self {
            flags: [from.input, from.output, from.control, from.local].map(|word| word as u16),
            discipline: from.discipline,
            chars: std::array::from_fn(|index| from.chars[index]),
            padding: 0,
        }
    }
}

fn speed(code: u32) -> Option<u32> {
    const BASIC: [u32; 16] =
        [0, 50, 75, 110, 134, 150, 200, 300, 600, 1200, 1800, 2400, 4800, 9600, 19200, 38400];
    const EXTENDED: [u32; 15] = [
        57_600, 115_200, 230_400, 460_800, 500_000, 576_000, 921_600, 1_000_000, 1_152_000,
        1_500_000, 2_000_000, 2_500_000, 3_000_000, 3_500_000, 4_000_000,
    ];
    match code.checked_sub(raw::BOTHER + 1) {
        Some(index) => EXTENDED.get(index as usize).copied(),
        None => BASIC.get(code as usize).copied(),
    }
}
