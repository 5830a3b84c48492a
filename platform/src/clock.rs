pub struct Timekeeper;
