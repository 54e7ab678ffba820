//! Declares a type for Rust and for C at once.

/// A struct with C's layout and no padding.
macro_rules! shared_struct {
    ($(#[doc = $doc:literal])* $name:ident { $($(#[doc = $note:literal])* $field:ident: $type:ty,)* }) => {
        $(#[doc = $doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        pub struct $name {
            $($(#[doc = $note])* pub $field: $type,)*
        }

        #[cfg(test)]
        impl $crate::abi::header::InC for $name {
            fn declare(variable: &str) -> String {
                format!("struct {} {variable}", $crate::abi::header::snake_case(stringify!($name)))
            }

            fn define() -> String {
                let fields = [$((
                    stringify!($field),
                    <$type as $crate::abi::header::InC>::declare(stringify!($field)),
                    std::mem::offset_of!($name, $field),
                )),*];
                $crate::abi::header::c_struct(stringify!($name), size_of::<$name>(), &fields)
            }
        }
    };
}

/// Numbers that travel in a word.
macro_rules! shared_enum {
    ($(#[doc = $doc:literal])* $name:ident { $($(#[doc = $note:literal])* $variant:ident = $value:literal,)* }) => {
        $(#[doc = $doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[doc = $note])* $variant = $value,)*
        }

        impl TryFrom<u32> for $name {
            type Error = u32;

            fn try_from(word: u32) -> Result<$name, u32> {
                match word {
                    $($value => Ok($name::$variant),)*
                    other => Err(other),
                }
            }
        }

        #[cfg(test)]
        impl $name {
            pub fn define() -> String {
                $crate::abi::header::c_enum(stringify!($name), &[$((stringify!($variant), $value)),*])
            }
        }
    };
}

pub(super) use {shared_enum, shared_struct};
