#![no_main]
ravelin_fuzz::fuzz!(ravelin::fuzz::POLICIES);
